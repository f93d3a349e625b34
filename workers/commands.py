"""The commands that run processes. Each imports its own code, so that the others start quickly."""

import os

import click
from flask import Flask
from flask.cli import with_appcontext

from app.cli.common import Command, one_line_errors, uses_database
from app.services import readiness, users
from app.settings import current_settings

_workers_option = click.option(
    "--workers", type=click.IntRange(1, 64), default=2, show_default=True, help="Worker processes."
)


def _address_options(command: Command) -> Command:
    port = click.option("--port", type=click.IntRange(1, 65535), default=8000, show_default=True)
    return click.option("--host", default="127.0.0.1", show_default=True)(port(command))


@click.command()
@_address_options
@click.option("--processes", type=click.IntRange(1, 64), default=2, show_default=True)
@uses_database
def web(host: str, port: int, processes: int) -> None:
    """Serve the API and the pages."""
    from workers.web import serve

    serve(host, port, processes)


@click.command()
@uses_database
def worker() -> None:
    """Send deliveries."""
    from workers.worker import run_worker

    readiness.check_redis()
    run_worker(current_settings())


@click.command()
@uses_database
def sweeper() -> None:
    """Hand due deliveries to the workers, and recover after crashes."""
    from workers.sweeper import run_sweeper

    readiness.check_redis()
    run_sweeper(current_settings())


@click.command()
@_address_options
@_workers_option
@with_appcontext
def up(host: str, port: int, workers: int) -> None:
    """Migrate, then run web, sweeper and workers, with private servers where no URL is set."""
    from workers.lifetime import StopFlag
    from workers.local.stack import running_stack

    settings, stop = current_settings(), StopFlag()
    with one_line_errors(), running_stack(settings, os.environ, host, port, workers) as stack:
        click.echo(f"Restante is running at {stack.url}. Ctrl-C stops it.")
        if not users.staff_exists():
            click.echo(f"To make the first admin: {settings.command} user create you@example.com")
        stack.supervise(stop)


@click.command()
@_address_options
@_workers_option
@with_appcontext
def demo(host: str, port: int, workers: int) -> None:
    """Run everything with sample tenants and traffic, in a data directory of its own."""
    from workers.local.demo import run_demo

    with one_line_errors():
        run_demo(current_settings().home, host, port, workers)


def register_commands(app: Flask) -> None:
    for command in (web, worker, sweeper, up, demo):
        app.cli.add_command(command)
