"""Commands for operators and scripts. Results go to standard output, all else to standard error."""

from flask import Flask

from app.cli import accounts, export, recover, replay


def register(app: Flask) -> None:
    for command in (
        accounts.tenant,
        accounts.user,
        accounts.key,
        replay.replay,
        export.export,
        recover.recover,
    ):
        app.cli.add_command(command)
