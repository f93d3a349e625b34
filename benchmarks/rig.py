"""A scratch installation with default settings and fsync on, for one benchmark run."""

import os
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import flask_migrate
import msgspec
import requests

from app.database import db, disconnect, run_alone
from app.factory import create_app
from app.services import channels, ingest, keys, tenants
from app.services.actors import cli_actor
from app.services.incoming import NewMessage
from app.settings import current_settings
from workers.local.children import Child, stop_all
from workers.local.servers import private_servers

ROOT = Path(__file__).parent.parent


@dataclass
class Rig:
    home: Path
    environ: dict[str, str]
    receiver: str
    # PostgreSQL and Redis.
    servers: Sequence[Child]

    def child(self, *arguments: str, **environ: str) -> Child:
        """A Python process of this installation."""
        command = [sys.executable, *arguments]
        return Child(arguments[-1], command, self.environ | environ, self.home / "children.log")

    def part(self, *arguments: str, **environ: str) -> Child:
        return self.child(str(ROOT / "wsgi.py"), *arguments, **environ)

    def tenant(self, name: str, channel_count: int, delay_ms: int = 0) -> str:
        """A tenant whose channel N takes the type `event.N`. Returns its API key."""
        _, api_key = tenants.create_tenant(cli_actor(), tenants.NewTenant(name=name, rate_limit=0))
        actor, _ = keys.authenticate(api_key, None)
        for n in range(channel_count):
            config = {"url": f"{self.receiver}/{delay_ms}/{n}"}
            new = channels.NewChannel(name=f"channel {n}", config=config, topics=[f"event.{n}"])
            channels.create_channel(actor, new)
        return api_key

    def backlog(self, api_key: str, count: int, channel_count: int, size: int = 1024) -> list[str]:
        """Accept messages through the product's own ingest. Returns their deliveries' ids."""
        _, sender = keys.authenticate(api_key, None)
        ids = []
        for start in range(0, count, 1000):
            batch = [
                NewMessage(type=f"event.{n % channel_count}", data=payload(size))
                for n in range(start, min(start + 1000, count))
            ]
            ids += [accepted.deliveries[0].id for accepted in ingest.accept(sender, batch)]
        return ids

    def report(self) -> dict:
        return requests.get(f"{self.receiver}/report", timeout=30).json()

    def empty(self) -> None:
        """Start the next measurement from the same state as the last."""
        db.session.remove()
        run_alone(f"TRUNCATE {', '.join(db.metadata.tables)}")
        run_alone("CHECKPOINT")


def payload(size: int) -> msgspec.Raw:
    return msgspec.Raw(b'{"text":"%s"}' % os.urandom(size // 2 - 6).hex().encode())


def wait_for(condition: Callable[[], object], seconds: float = 600) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("The benchmark is stuck.")
        time.sleep(0.25)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def running(*children: Child) -> Iterator[None]:
    try:
        for child in children:
            child.start()
        yield
    finally:
        stop_all(children)


@contextmanager
def scratch_rig() -> Iterator[Rig]:
    with tempfile.TemporaryDirectory(prefix="restante-benchmark-") as home:
        environ = {
            "PATH": os.environ["PATH"],
            "PYTHONPATH": str(ROOT),
            "RESTANTE_HOME": home,
            "RESTANTE_ALLOWED_NETWORKS": "127.0.0.1",
        }
        with create_app(environ).app_context(), private_servers(current_settings()) as servers:
            port = free_port()
            rig = Rig(Path(home), environ, f"http://127.0.0.1:{port}", servers)
            flask_migrate.upgrade()
            [(version,)] = run_alone("SHOW server_version")
            print(f"{os.cpu_count()} cores, Python {sys.version.split()[0]}, PostgreSQL {version}")
            try:
                with running(rig.child("-m", "benchmarks.receiver", str(port))):
                    yield rig
            finally:
                disconnect()
