"""Creating, changing and finding channels."""

from typing import Annotated, Any

import msgspec
import sqlalchemy as sa
from msgspec import UNSET, Meta, UnsetType
from yarl import URL

from app.channels import ADAPTERS
from app.channels.contract import Adapter, Destination
from app.channels.fields import check_url
from app.channels.signing import new_signing_key
from app.database import db
from app.errors import Invalid, NotFound
from app.models import Channel
from app.services import audit, outbox, routing, vault
from app.services.actors import Actor, Permission, get_owned
from app.services.paging import Page, Paging, paginate
from app.services.retries import DEFAULT_SCHEDULE
from app.services.uniqueness import unique
from app.settings import current_settings
from app.validation import Input, Label, Name, convert, given_fields

DEFAULT_MAX_IN_FLIGHT = 256
_NAME_TAKEN = "There is already a channel with this name."

Topics = Annotated[list[Label], Meta(max_length=100)]
RetrySchedule = Annotated[list[Annotated[float, Meta(ge=0, le=7 * 86400)]], Meta(max_length=50)]
MaxInFlight = Annotated[int, Meta(ge=1, le=1000)]


class NewChannel(Input):
    name: Name
    config: dict[str, Any]
    kind: Name = "webhook"
    topics: Topics = msgspec.field(default_factory=lambda: ["*"])
    active: bool = True
    retry_schedule: RetrySchedule = msgspec.field(default_factory=lambda: list(DEFAULT_SCHEDULE))
    max_in_flight: MaxInFlight = DEFAULT_MAX_IN_FLIGHT


class ChannelChanges(Input):
    name: Name | UnsetType = UNSET
    # Fields left out of it stay as they are.
    config: dict[str, Any] | UnsetType = UNSET
    kind: Name | UnsetType = UNSET
    topics: Topics | UnsetType = UNSET
    active: bool | UnsetType = UNSET
    retry_schedule: RetrySchedule | UnsetType = UNSET
    max_in_flight: MaxInFlight | UnsetType = UNSET


def create_channel(actor: Actor, new: NewChannel) -> Channel:
    actor.require(Permission.MANAGE_CHANNELS)
    adapter = ADAPTERS.get(new.kind)
    if adapter is None:
        raise Invalid(f"kind: Expected one of {', '.join(ADAPTERS)}.", field="kind")
    fields = given_fields(new)
    config = _checked_config(adapter, fields.pop("config"))
    channel = Channel(tenant_id=actor.require_tenant(), **fields)
    _set_destination(channel, Destination(config, (new_signing_key(),) if adapter.signs else ()))
    with unique("name", _NAME_TAKEN):
        db.session.add(channel)
    routing.publish_route(channel)
    audit.add(actor, "create", "channel", channel.id, channel.tenant_id, name=channel.name)
    db.session.commit()
    return channel


def update_channel(actor: Actor, channel_id: str, changes: ChannelChanges) -> Channel:
    actor.require(Permission.MANAGE_CHANNELS)
    channel = get_owned(actor, Channel, channel_id, "channel", lock=True)
    fields = given_fields(changes)
    if fields.pop("kind", channel.kind) != channel.kind:
        raise Invalid("kind: A channel's kind cannot change. Create a new channel.", field="kind")
    changed = _change_config(channel, fields.pop("config")) if "config" in fields else []
    with unique("name", _NAME_TAKEN):
        for name, value in fields.items():
            if getattr(channel, name) != value:
                setattr(channel, name, value)
                changed.append(name)
    if {"name", "topics"} & set(changed):
        routing.publish_route(channel)
    if changed:
        audit.add(actor, "update", "channel", channel.id, channel.tenant_id, changed=changed)
    db.session.commit()
    if any(name == "active" or name.startswith("config.") for name in changed):
        outbox.make_channel_due(channel.id)
    return channel


def deactivate_gone(channel_id: str, sealed: str) -> None:
    """Honour a "gone" reply, unless the destination has changed since that request."""
    channel = db.session.scalar(
        sa.update(Channel)
        .where(Channel.id == channel_id, Channel.sealed == sealed, Channel.active)
        .values(active=False)
        .returning(Channel)
    )
    if channel:
        system = Actor("system", "worker", "Restante", frozenset())
        audit.add(system, "deactivate", "channel", channel.id, channel.tenant_id, cause="gone")
    db.session.commit()
    if channel:
        outbox.make_channel_due(channel_id)


def get_channel(actor: Actor, channel_id: str) -> Channel:
    return get_owned(actor, Channel, channel_id, "channel")


def find_channel(actor: Actor, name_or_id: str) -> Channel:
    actor.require(Permission.READ)
    owned = sa.select(Channel).where(actor.owns(Channel.tenant_id))
    found = (
        db.session.scalars(owned.where(Channel.id == name_or_id)).all()
        or (
            db.session.scalars(
                owned.where(sa.func.lower(Channel.name) == sa.func.lower(name_or_id))
            )
        ).all()
    )
    if len(found) > 1:
        raise Invalid(
            f"{len(found)} tenants have a channel {name_or_id!r}. Name the tenant too.",
            field="channel",
        )
    if not found:
        raise NotFound(f"There is no channel {name_or_id!r}.", field="channel")
    return found[0]


def list_channels(actor: Actor, paging: Paging) -> Page[Channel]:
    actor.require(Permission.READ)
    return paginate(sa.select(Channel).where(actor.owns(Channel.tenant_id)), paging, Channel.id)


def public_config(channel: Channel) -> dict[str, Any]:
    """The config without its secret fields, which are never shown again."""
    secret = ADAPTERS[channel.kind].secret_fields()
    config = msgspec.structs.asdict(vault.destination_of(channel).config)
    return {name: value for name, value in config.items() if name not in secret}


def _checked_config(adapter: Adapter[Any], values: dict[str, Any]) -> Any:
    config = convert(values, adapter.config_type, within="config")
    check_url(adapter.url(config), current_settings().allowed_networks)
    return config


def _change_config(channel: Channel, given: dict[str, Any]) -> list[str]:
    """Return the names of the fields that changed."""
    adapter, old = ADAPTERS[channel.kind], vault.destination_of(channel)
    before = msgspec.structs.asdict(old.config)
    config = _checked_config(adapter, before | given)
    if URL(adapter.url(config)).host != URL(adapter.url(old.config)).host:
        # Otherwise anyone who may edit a channel could read its secrets by redirecting it.
        for name in adapter.secret_fields():
            if before[name] and name not in given:
                field = f"config.{name}"
                raise Invalid(f"{field}: The host has changed, so enter this anew.", field=field)
    changed = [f"config.{name}" for name, was in before.items() if getattr(config, name) != was]
    if changed:
        _set_destination(channel, Destination(config, old.signing_keys))
    return changed


def _set_destination(channel: Channel, destination: Destination[Any]) -> None:
    channel.sealed = vault.seal(destination)
    # Paths and queries often hold tokens.
    channel.target = str(URL(ADAPTERS[channel.kind].url(destination.config)).origin())
