"""How values read on a page."""

from datetime import UTC, datetime, tzinfo
from zoneinfo import ZoneInfo

import msgspec
from flask import Flask, g, request
from markupsafe import Markup

from app.blueprints.pages.access import page_url
from app.causes import Cause
from app.models import Status
from app.services import redaction
from app.services.actors import Permission
from app.times import iso

_UNITS = ((86400, "d"), (3600, "h"), (60, "min"), (1, "s"))


def init_app(app: Flask) -> None:
    app.jinja_env.trim_blocks = app.jinja_env.lstrip_blocks = True
    app.jinja_env.globals.update(
        page_url=page_url,
        zone=viewer_zone,
        zip=zip,
        Cause=Cause,
        Permission=Permission,
        Status=Status,
    )
    app.jinja_env.filters.update(
        ago=ago,
        clock=clock,
        counted=counted,
        duration=duration,
        number="{:,}".format,
        pretty_json=pretty_json,
        redact_json=redaction.redact_json,
        redact_text=redaction.redact_text,
        reply_text=redaction.reply_text,
    )


def viewer_zone() -> tzinfo:
    """The browser's zone, which a script keeps in a cookie; UTC without one."""
    if "zone" not in g:
        try:
            g.zone = ZoneInfo(request.cookies.get("zone", "UTC"))
        except (KeyError, ValueError, OSError):
            g.zone = UTC
    zone: tzinfo = g.zone
    return zone


def duration(seconds: float) -> str:
    """Roughly, in the largest unit of which there are at least two."""
    size, unit = next((pair for pair in _UNITS if seconds >= 2 * pair[0]), _UNITS[-1])
    return f"{round(seconds / size):,} {unit}"


def clock(moment: datetime) -> Markup:
    return _time_tag(moment, _local(moment), _relative(moment))


def ago(moment: datetime) -> Markup:
    return _time_tag(moment, _relative(moment), _local(moment))


def counted(count: int, noun: str) -> str:
    plural = noun[:-1] + "ies" if noun.endswith(("ry", "cy")) else noun + "s"
    return f"{count:,} {noun if count == 1 else plural}"


def pretty_json(text: str) -> str:
    return msgspec.json.format(text, indent=2)


def _local(moment: datetime) -> str:
    return moment.astimezone(viewer_zone()).strftime("%Y-%m-%d %H:%M:%S")


def _relative(moment: datetime) -> str:
    seconds = (datetime.now(UTC) - moment).total_seconds()
    if abs(seconds) < 1:
        return "now"
    return f"{duration(seconds)} ago" if seconds > 0 else f"in {duration(-seconds)}"


def _time_tag(moment: datetime, text: str, title: str) -> Markup:
    return Markup('<time datetime="{}" title="{}">{}</time>').format(iso(moment), title, text)
