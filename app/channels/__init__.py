"""Channel kinds. Each is one adapter; see `contract`."""

from typing import Any

from app.channels.contract import Adapter
from app.channels.webhook import Webhook

ADAPTERS: dict[str, Adapter[Any]] = {adapter.kind: adapter for adapter in (Webhook(),)}
