"""The JSON API."""

from app.blueprints.api import channels, deliveries, messages, records, sources
from app.blueprints.api.wire import blueprint

__all__ = ["blueprint", "channels", "deliveries", "messages", "records", "sources"]
