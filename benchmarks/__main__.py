import click

from benchmarks.drain import drain

click.Group(commands=[drain], help="Each runs on a scratch PostgreSQL and Redis.")(
    prog_name="./run benchmark"
)
