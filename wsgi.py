"""The entry point for WSGI servers (`wsgi:app`), `flask` and `restante`."""

import sys

from flask.cli import FlaskGroup

from app.errors import SetupError
from app.factory import create_app
from workers.commands import register_commands

try:
    app = create_app()
except SetupError as error:
    sys.exit(f"Error: {error}")
register_commands(app)


def main() -> None:
    commands = FlaskGroup(
        help="Restante delivers webhooks and notifications, and never loses one.",
        create_app=lambda: app,
        add_default_commands=False,
        add_version_option=False,
        load_dotenv=False,
    )
    commands.params.clear()  # Flask's own options, such as --app, mean nothing here.
    commands.main(prog_name=app.config["SETTINGS"].command)


if __name__ == "__main__":
    main()
