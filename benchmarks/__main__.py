import click

from benchmarks.chaos import chaos
from benchmarks.console import console
from benchmarks.drain import drain
from benchmarks.ingest import ingest

click.Group(
    commands=[drain, ingest, console, chaos], help="Each runs on a scratch PostgreSQL and Redis."
)(prog_name="./run benchmark")
