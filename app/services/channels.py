"""Creating, changing and finding channels."""

from collections.abc import Collection
from typing import Annotated, Any

import msgspec
import sqlalchemy as sa
from msgspec import UNSET, Meta, UnsetType
from yarl import URL

from app.channels import ADAPTERS
from app.channels.contract import Adapter, Destination
from app.channels.fields import check_url
from app.channels.signing import new_signing_key, rotated
from app.database import database_now, db
from app.errors import Forbidden, Invalid, NotFound
from app.ids import is_id
from app.models import Channel
from app.services import audit, outbox, routing, vault
from app.services.actors import Actor, Permission, get_owned
from app.services.changes import assign, unique
from app.services.paging import Page, Paging, paginate
from app.services.redaction import redact_text
from app.services.retries import DEFAULT_SCHEDULE
from app.settings import current_settings
from app.validation import Input, Label, Name, convert, given_fields

DEFAULT_MAX_IN_FLIGHT = 256
_NAME_TAKEN = "There is already a channel with this name."
_LIVE = Channel.deleted_at.is_(None)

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
    paused: bool | UnsetType = UNSET
    locked: bool | UnsetType = UNSET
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


def update_channel(actor: Actor, channel_id: str, changes: ChannelChanges) -> tuple[Channel, bool]:
    """Also returns whether the change may have mended the channel."""
    channel, fields = channel_to_change(actor, channel_id), given_fields(changes)
    if fields.pop("kind", channel.kind) != channel.kind:
        raise Invalid("kind: A channel's kind cannot change. Create a new channel.", field="kind")
    if fields.get("locked", channel.locked) != channel.locked:
        actor.require(Permission.MANAGE_TENANTS)
    # The config's fields are named in the audit log, but their values may be secret.
    config = _change_config(channel, fields.pop("config")) if "config" in fields else []
    with unique("name", _NAME_TAKEN):
        changed = assign(channel, fields)
    if changed.keys() & {"name", "topics"}:
        routing.publish_route(channel)
    if changed or config:
        details = changed | ({"changed": config} if config else {})
        audit.add(actor, "update", "channel", channel.id, channel.tenant_id, **details)
    db.session.commit()
    if config or changed.keys() & {"active", "paused"}:
        outbox.make_channel_due(channel.id)
    return channel, channel.active and bool(config or "active" in changed)


def delete_channel(actor: Actor, channel_id: str) -> None:
    """Its deliveries stay, and those that were pending become dead letters."""
    channel = channel_to_change(actor, channel_id)
    channel.deleted_at, channel.active, channel.sealed = database_now(), False, ""
    routing.publish_route(channel)
    audit.add(actor, "delete", "channel", channel.id, channel.tenant_id, name=channel.name)
    db.session.commit()
    outbox.make_channel_due(channel.id)


def rotate_secret(actor: Actor, channel_id: str) -> str:
    """Return a new signing secret. The old one goes on signing beside it for a while."""
    channel = channel_to_change(actor, channel_id)
    old = vault.destination_of(channel)
    if not old.signing_keys:
        raise Invalid("This kind of channel has no signing secret.")
    signing_keys = rotated(old.signing_keys)
    _set_destination(channel, Destination(old.config, signing_keys))
    audit.add(actor, "rotate_secret", "channel", channel.id, channel.tenant_id)
    db.session.commit()
    return signing_keys[0].secret


def reveal_secret(actor: Actor, channel_id: str) -> str:
    actor.require(Permission.REVEAL)
    channel = get_live_channel(actor, channel_id)
    for key in vault.destination_of(channel).signing_keys:
        audit.add(actor, "reveal", "channel", channel.id, channel.tenant_id)
        db.session.commit()
        return key.secret
    raise Invalid("This kind of channel has no signing secret.")


def may_change(actor: Actor, channel: Channel) -> bool:
    needed = Permission.MANAGE_TENANTS if channel.locked else Permission.MANAGE_CHANNELS
    return actor.may(needed) and channel.deleted_at is None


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


def get_live_channel(actor: Actor, channel_id: str, *, lock: bool = False) -> Channel:
    channel = get_owned(actor, Channel, channel_id, "channel", lock=lock)
    if channel.deleted_at:
        raise NotFound("This channel has been deleted.")
    return channel


def find_channel(actor: Actor, name_or_id: str) -> Channel:
    """A deleted channel is found by its id alone."""
    actor.require(Permission.READ)
    named = (sa.func.lower(Channel.name) == sa.func.lower(name_or_id)) & _LIVE
    matching = Channel.id == name_or_id if is_id(name_or_id) else named
    found = db.session.scalars(
        sa.select(Channel).where(actor.owns(Channel.tenant_id), matching)
    ).all()
    if len(found) > 1:
        raise Invalid(
            f"{len(found)} tenants have a channel {name_or_id!r}. Name the tenant too.",
            field="channel",
        )
    if not found:
        raise NotFound(f"There is no channel {name_or_id!r}.", field="channel")
    return found[0]


def list_channels(actor: Actor, paging: Paging, search: str | None = None) -> Page[Channel]:
    actor.require(Permission.READ)
    query = sa.select(Channel).where(actor.owns(Channel.tenant_id), _LIVE)
    if search:
        query = query.where(Channel.name.icontains(search, autoescape=True))
    return paginate(query, paging, Channel.id)


def channels_by_id(ids: Collection[str]) -> dict[str, Channel]:
    """For ids that came from rows which the actor may see."""
    query = sa.select(Channel).where(Channel.id.in_(ids))
    return {channel.id: channel for channel in db.session.scalars(query)}


def public_config(channel: Channel) -> dict[str, Any]:
    """The config without its secret fields, which are never shown again."""
    secret = ADAPTERS[channel.kind].secret_fields()
    config = msgspec.structs.asdict(vault.destination_of(channel).config)
    return {name: value for name, value in config.items() if name not in secret}


def described_config(channel: Channel) -> list[tuple[str, Any]]:
    """Each config field that is set, by title, in a form that anyone in the tenant may see."""
    adapter, config = ADAPTERS[channel.kind], vault.destination_of(channel).config
    described = []
    for field in msgspec.structs.fields(config):
        if not (value := getattr(config, field.name)):
            continue
        if field.name in adapter.secret_fields():
            value = f"{', '.join(value)} (hidden)" if isinstance(value, dict) else "Hidden"
        described.append((field.type.__metadata__[0].title, redact_text(str(value))))
    return described


def channel_to_change(actor: Actor, channel_id: str, *, lock: bool = True) -> Channel:
    actor.require(Permission.MANAGE_CHANNELS)
    channel = get_live_channel(actor, channel_id, lock=lock)
    if not may_change(actor, channel):
        raise Forbidden("Staff have locked this channel against changes.", code="channel_locked")
    return channel


def _checked_config(adapter: Adapter[Any], values: dict[str, Any]) -> Any:
    config = convert(values, adapter.config_type, within="config")
    check_url(adapter.url(config), current_settings().allowed_networks)
    return config


def _change_config(channel: Channel, given: dict[str, Any]) -> list[str]:
    """Return the names of the fields that changed."""
    adapter, old = ADAPTERS[channel.kind], vault.destination_of(channel)
    before = msgspec.structs.asdict(old.config)
    config = _checked_config(adapter, before | given)
    if _origin(adapter, config) != _origin(adapter, old.config):
        # Otherwise anyone who may edit a channel could read its secrets by redirecting it.
        for name in adapter.secret_fields():
            if before[name] and name not in given:
                field = f"config.{name}"
                raise Invalid(f"{field}: The host has changed. Enter this anew.", field=field)
    changed = [f"config.{name}" for name, was in before.items() if getattr(config, name) != was]
    if changed:
        _set_destination(channel, Destination(config, old.signing_keys))
    return changed


def _set_destination(channel: Channel, destination: Destination[Any]) -> None:
    channel.sealed = vault.seal(destination)
    channel.target = _origin(ADAPTERS[channel.kind], destination.config)


def _origin(adapter: Adapter[Any], config: Any) -> str:
    """Scheme, host and port. Paths and queries often hold tokens."""
    return str(URL(adapter.url(config)).origin())
