"""The data directory (RESTANTE_HOME), and the addresses of its private servers."""

import hashlib
import os
import secrets
import tempfile
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from app.errors import SetupError


@dataclass(frozen=True)
class Home:
    path: Path

    @property
    def sockets(self) -> Path:
        # Not under `path`, since a socket's path holds only about 100 bytes, and not under
        # TMPDIR, which differs between the shells that have to find it.
        digest = hashlib.sha256(os.fsencode(self.path)).hexdigest()[:16]
        sockets = Path("/tmp") / f"restante-{os.geteuid()}-{digest}"
        if os.path.lexists(sockets) and sockets.lstat().st_uid != os.geteuid():
            raise SetupError(f"{sockets} belongs to another user. Have it removed.")
        return sockets

    @property
    def database_url(self) -> str:
        return f"postgresql://restante@/restante?host={quote(str(self.sockets))}"

    @property
    def redis_url(self) -> str:
        return f"unix://{self.sockets}/redis.sock"

    @property
    def key_file(self) -> Path:
        return self.path / "secret_key"

    def create(self) -> None:
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise self._unusable(error) from None

    def secret_key(self) -> str:
        """The key of the private database, generated on first use."""
        self.create()
        file = self.key_file
        try:
            if not file.exists():
                self._write_once(file, secrets.token_urlsafe(48))
            return file.read_text().strip()
        except OSError as error:
            raise self._unusable(error) from None

    def _write_once(self, file: Path, text: str) -> None:
        # Linking a finished file means that racing processes all read the same, whole key.
        with tempfile.NamedTemporaryFile("w", dir=self.path) as draft:
            draft.write(text)
            draft.flush()
            os.fsync(draft.fileno())
            try:
                os.link(draft.name, file)
            except FileExistsError:
                return

    def _unusable(self, error: OSError) -> SetupError:
        return SetupError(
            f"Cannot use the data directory {self.path}: {error.strerror}. "
            "Set RESTANTE_HOME to a directory that you can write to."
        )
