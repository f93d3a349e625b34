"""The entry point for WSGI servers (`wsgi:app`), `flask` and `restante`."""

import gc
import os
import sys
from functools import cache

import click
from flask import Flask
from flask.cli import FlaskGroup

from app.errors import SetupError
from app.version import VERSION


@cache
def _build_app() -> Flask:
    # Importing makes many objects that all stay. Collecting among them, now and at each later
    # pass, would take a third of the start-up and pause requests.
    gc.disable()
    from app.factory import create_app
    from workers.commands import register_commands

    try:
        app = create_app()
    except SetupError as error:
        sys.exit(f"Error: {error}")
    register_commands(app)
    gc.freeze()
    gc.enable()
    return app


def __getattr__(name: str) -> Flask:
    """`app` is built on first use, so that `--version` needs no settings and writes nothing."""
    if name != "app":
        raise AttributeError(name)
    return _build_app()


def main() -> None:
    commands = FlaskGroup(
        help="Restante delivers webhooks and notifications, and never loses one.",
        create_app=_build_app,
        add_default_commands=False,
        add_version_option=False,
        load_dotenv=False,
    )
    commands.params.clear()  # Flask's own options, such as --app, mean nothing here.
    click.version_option(VERSION, message="restante %(version)s")(commands)
    commands.main(prog_name=os.environ.get("RESTANTE_COMMAND") or "restante")


if __name__ == "__main__":
    main()
