"""Commands for operators and scripts. Results go to standard output, all else to standard error."""

from flask import Flask

from app.cli import accounts, export, recover, replay, system


def register(app: Flask) -> None:
    for command in (
        accounts.tenant,
        accounts.user,
        accounts.key,
        replay.replay,
        export.export,
        recover.recover,
        system.doctor,
        system.secret_key,
    ):
        app.cli.add_command(command)
