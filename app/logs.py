"""Structured logs on standard error, which leaves standard output to commands' results."""

import logging
import sys

import structlog
from flask import g, has_request_context, request
from structlog.typing import EventDict, Processor


def configure_logs(log_format: str, level: str) -> None:
    renderer: Processor = (
        structlog.processors.JSONRenderer()
        if log_format == "json"
        # The plain formatter, because the rich one prints local variables, and so secrets.
        else structlog.dev.ConsoleRenderer(
            colors=sys.stderr.isatty(), exception_formatter=structlog.dev.plain_traceback
        )
    )
    common: list[Processor] = [
        _add_request,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        structlog.processors.format_exc_info,
    ]
    structlog.configure(
        processors=[*common, structlog.stdlib.ProcessorFormatter.wrap_for_formatter],
        logger_factory=lambda *_: logging.getLogger("restante"),
        wrapper_class=structlog.make_filtering_bound_logger(level),
    )
    handler = logging.StreamHandler()
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(processor=renderer, foreign_pre_chain=common)
    )
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.getLogger("restante").setLevel(level.upper())


def _add_request(_logger: object, _method: str, event: EventDict) -> EventDict:
    """The route and not the path, which may hold a link's token."""
    if has_request_context():
        event.setdefault("route", request.endpoint)
        if actor := g.get("actor"):
            event.setdefault("tenant", actor.tenant_id)
            event.setdefault("actor", str(actor))
    return event
