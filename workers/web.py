"""Serves the app with Granian."""

import errno
import socket
from http.client import HTTPConnection, HTTPException
from urllib.parse import urlsplit

from granian import Granian
from granian.constants import Interfaces
from granian.log import LogLevels

from app.database import disconnect
from app.errors import SetupError
from app.factory import create_app

# Each holds a database connection while it serves a request.
THREADS = 8


def serve(host: str, port: int, processes: int) -> None:
    check_port(host, port)
    disconnect()  # Forked processes must not share connections.
    Granian(
        "restante",
        address=_resolve(host, port)[1][0],
        port=port,
        interface=Interfaces.WSGI,
        workers=processes,
        blocking_threads=THREADS,
        websockets=False,
        respawn_failed_workers=True,
        workers_kill_timeout=10,
        log_level=LogLevels.error,
    ).serve(
        # Granian's own loader would import from the current directory first.
        target_loader=create_app,
        wrap_loader=False,
    )


def check_port(host: str, port: int) -> None:
    """Granian shares a port with any other Granian, so a second Restante would go unnoticed."""
    try:
        family, address = _resolve(host, port)
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(address)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            problem = (
                f"Port {port} is in use. Stop what listens there, or choose another with --port."
            )
        else:
            problem = f"Cannot listen on {host}:{port} ({error.strerror}). Change --host or --port."
        raise SetupError(problem) from None


def local_url(host: str, port: int) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def answers(url: str) -> bool:
    connection = HTTPConnection(urlsplit(url).netloc, timeout=2)
    try:
        connection.request("GET", "/healthz")
        return connection.getresponse().status == 200
    except (OSError, HTTPException):
        return False
    finally:
        connection.close()


def _resolve(host: str, port: int) -> tuple[int, tuple[str, int]]:
    """IPv4 first, which is what people mean by `localhost`."""
    family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
    return family, (str(address[0]), port)
