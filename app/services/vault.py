"""Encrypts channels' configs and signing keys at rest, under a key derived from SECRET_KEY."""

import base64
from functools import cache, lru_cache
from typing import Any

import msgspec
import sqlalchemy as sa
from cryptography.fernet import Fernet, InvalidToken
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from app.channels import ADAPTERS
from app.channels.contract import Destination
from app.database import db
from app.errors import SetupError
from app.models import Channel
from app.settings import current_settings


@cache
def _cipher(secret_key: str) -> Fernet:
    key = HKDF(SHA256(), 32, salt=None, info=b"restante channel secrets").derive(
        secret_key.encode()
    )
    return Fernet(base64.urlsafe_b64encode(key))


def seal(destination: Destination[Any]) -> str:
    return encrypt(msgspec.json.encode(destination).decode())


@lru_cache(maxsize=10_000)
def unseal(secret_key: str, adapter: str, sealed: str) -> Destination[Any]:
    shape: Any = Destination
    opened: Destination[Any] = msgspec.json.decode(
        _cipher(secret_key).decrypt(sealed), type=shape[ADAPTERS[adapter].config_type]
    )
    return opened


def destination_of(channel: Channel) -> Destination[Any]:
    return unseal(current_settings().secret_key, channel.adapter, channel.sealed)


def check_secret_key() -> None:
    """Under a wrong key, every delivery would become a dead letter."""
    channel = db.session.scalar(sa.select(Channel).where(Channel.deleted_at.is_(None)).limit(1))
    try:
        if channel:
            destination_of(channel)
    except InvalidToken:
        raise SetupError(
            "SECRET_KEY is not the key that this database's channel secrets were encrypted with. "
            "Set it to that key."
        ) from None


def encrypt(text: str) -> str:
    return _cipher(current_settings().secret_key).encrypt(text.encode()).decode()


def decrypt(sealed: str) -> str:
    return _cipher(current_settings().secret_key).decrypt(sealed).decode()
