"""A channel's form, built from its adapter's config type."""

import re
from functools import cache
from typing import Any

import msgspec
from msgspec import inspect
from wtforms import (
    BooleanField,
    Field,
    IntegerField,
    PasswordField,
    SelectField,
    StringField,
    TextAreaField,
)
from wtforms.validators import InputRequired, NumberRange

from app.blueprints.forms import Form, name_field, trimmed
from app.channels import ADAPTERS
from app.errors import Invalid
from app.models import Channel
from app.services import channels, vault
from app.services.retries import DEFAULT_SCHEDULE

_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_WAIT = re.compile(
    r"(\d{1,9}(?:\.\d{1,9})?) ?"
    r"(?:(d)(?:ays?)?|(h)(?:ours?)?|(m)(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)?\b",
    re.IGNORECASE,
)


def schedule_text(schedule: list[float] | tuple[float, ...]) -> str:
    def spelled(seconds: float) -> str:
        unit = next((unit for unit, size in _UNITS.items() if seconds and not seconds % size), "s")
        return f"{seconds / _UNITS[unit]:.9g}{unit}"

    return ", ".join(map(spelled, schedule))


class ChannelForm(Form):
    kind: str

    name = name_field()
    topics = TextAreaField(
        "Topics",
        description="The message types that it gets, one to a line. * stands for anything, "
        "as in order.*",
        render_kw={"rows": 2},
    )
    retry_schedule = StringField(
        "Waits between tries",
        default=schedule_text(DEFAULT_SCHEDULE),
        description="Such as 30s, 5m, 2h. After the last, a delivery becomes a dead letter. "
        "Leave it empty for a single try.",
    )
    max_in_flight = IntegerField(
        "Most requests at once",
        [InputRequired(), NumberRange(1, 1000)],
        default=channels.DEFAULT_MAX_IN_FLIGHT,
    )

    @property
    def config_fields(self) -> list[Field]:
        return [field for field in self if field.name.startswith(("config_", "clear_"))]

    def values(self) -> dict[str, Any]:
        """As the API would take them."""
        return {
            "name": self.name.data,
            "kind": self.kind,
            "config": self._config(),
            "topics": [topic for topic in map(trimmed, self._lines(self.topics)) if topic],
            "retry_schedule": self._schedule(),
            "max_in_flight": self.max_in_flight.data,
        }

    def _config(self) -> dict[str, Any]:
        """A blank secret field is left out, and so keeps its value."""
        adapter, config = ADAPTERS[self.kind], {}
        for spec in msgspec.structs.fields(adapter.config_type):
            field = self[f"config_{spec.name}"]
            value = self._pairs(field) if isinstance(field, TextAreaField) else field.data
            cleared = self.data.get(f"clear_{spec.name}")
            if value or cleared or spec.name not in adapter.secret_fields():
                config[spec.name] = value
        return config

    def _pairs(self, field: Field) -> dict[str, str]:
        pairs = [line.partition(":") for line in self._lines(field) if line.strip()]
        if not all(colon for _, colon, _ in pairs):
            raise Invalid("Write each line as Name: value.", field=field.name)
        return {name.strip(): value.strip() for name, _, value in pairs}

    def _schedule(self) -> list[float]:
        text = self.retry_schedule.data or ""
        if _WAIT.sub("", text).strip(" ,;"):
            raise Invalid("Write waits such as 30s, 5m, 2h or 1d.", field="retry_schedule")
        return [float(n) * _UNITS["".join(unit).lower() or "s"] for n, *unit in _WAIT.findall(text)]

    @staticmethod
    def _lines(field: Field) -> list[str]:
        return str(field.data or "").splitlines()


def form_for(kind: str, channel: Channel | None = None) -> ChannelForm:
    if channel is None:
        return _form_class(kind, editing=False)(topics="*")
    form = _form_class(kind, editing=True)(
        name=channel.name,
        topics="\n".join(channel.topics),
        retry_schedule=schedule_text(channel.retry_schedule),
        max_in_flight=channel.max_in_flight,
        **{f"config_{name}": value for name, value in channels.public_config(channel).items()},
    )
    config = vault.destination_of(channel).config
    for name in ADAPTERS[kind].secret_fields():
        if f"clear_{name}" in form and not getattr(config, name):
            del form[f"clear_{name}"]
    return form


@cache
def _form_class(kind: str, editing: bool) -> type[ChannelForm]:
    adapter = ADAPTERS[kind]
    struct, fields = inspect.type_info(adapter.config_type), {}
    assert isinstance(struct, inspect.StructType)
    for spec in struct.fields:
        secret = spec.name in adapter.secret_fields()
        assert isinstance(spec.type, inspect.Metadata), "Config fields need a title."
        about = spec.type.extra_json_schema or {}
        description = about.get("description", "")
        if secret:
            description += " Never shown again." + " Leave it empty to keep it." * editing
        required = spec.required and not (secret and editing)
        options = {"label": about["title"], "description": description.strip()}
        options["validators"] = [InputRequired()] * required
        fields[f"config_{spec.name}"] = _field(spec, spec.type.type, secret, options)
        if secret and editing and not spec.required:
            fields[f"clear_{spec.name}"] = BooleanField(
                f"Remove the stored {about['title'].lower()}"
            )
    return type(f"{adapter.label}Form", (ChannelForm,), {"kind": kind, **fields})


def _field(
    spec: inspect.Field, shape: inspect.Type, secret: bool, options: dict[str, Any]
) -> Field:
    if spec.default is not msgspec.NODEFAULT:
        options["default"] = spec.default
    match shape:
        case inspect.DictType():
            return TextAreaField(**options, render_kw={"rows": 2, "placeholder": "Name: value"})
        case inspect.LiteralType():
            return SelectField(**options, choices=[(value, str(value)) for value in shape.values])
        case inspect.BoolType():
            return BooleanField(**options)
    if secret:
        return PasswordField(**options, filters=[trimmed], render_kw={"autocomplete": "off"})
    return StringField(**options, filters=[trimmed])
