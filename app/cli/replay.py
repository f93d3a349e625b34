"""`flask replay`."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import click
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from app.cli.common import filter_options, json_option, print_json, uses_database
from app.database import db
from app.services import deliveries
from app.services import replay as replays
from app.services.actors import Actor, cli_actor
from app.services.filters import DeliveryFilter, parse_filter
from app.validation import Label, Line, convert

POLL_SECONDS = 0.5


@click.command()
@click.argument("ids", nargs=-1, metavar="[ID]...")
@filter_options
@click.option("--all", "everything", is_flag=True, help="Take every dead letter of every tenant.")
@click.option("--dry-run", is_flag=True, help="Count the matches and change nothing.")
@click.option("--limit", type=click.IntRange(min=1), help="Stop after this many, oldest first.")
@click.option("--reason", help="Why, for the audit log.")
@click.option("--wait", is_flag=True, help="Follow the outcomes; exit 1 if any failed again.")
@click.option("--yes", is_flag=True, help="Do not ask first.")
@json_option
@uses_database
def replay(
    ids: tuple[str, ...],
    everything: bool,
    dry_run: bool,
    limit: int | None,
    reason: str | None,
    wait: bool,
    yes: bool,
    as_json: bool,
    **filters: str | None,
) -> None:
    """Send dead letters again: those with the given ids, or all that match the filters."""
    actor = cli_actor()
    ids = tuple(dict.fromkeys(convert(ids, list[Label], within="id")))
    reason = convert(reason, Line | None, within="reason")
    where = replace(parse_filter(actor, filters), ids=ids or None)
    if not (where.narrows or everything):
        raise click.ClickException("Give ids or a filter, or --all to replay every dead letter.")
    if unknown := deliveries.unknown_ids(actor, ids):
        raise click.ClickException(f"There is no delivery {', '.join(unknown)}.")

    where = where.until_now()
    forecast = replays.forecast(actor, where)
    db.session.commit()  # No transaction stays open while someone thinks it over.
    count = min(forecast.replayable, limit or forecast.replayable)
    if dry_run:
        print_json({"matched": forecast.replayable, "skipped": forecast.skipped.total()})
        return
    if count and not (yes or ids):
        click.confirm(f"Replay {count:,} dead letters?", abort=True, err=True)

    replayed: list[str] = []
    with _progress_bar(hidden=as_json) as progress:
        task = progress.add_task("Replaying", total=count)

        def on_chunk(chunk: Sequence[str]) -> None:
            progress.advance(task, len(chunk))
            replayed.extend(chunk if wait else ())

        summary = replays.replay_matching(actor, where, limit, reason, on_chunk).summary()
        if wait:
            summary |= _follow(actor, replayed, progress)
    print_json(summary)
    if summary.get("failed_again"):
        raise SystemExit(1)


def _progress_bar(hidden: bool) -> Progress:
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    return Progress(*columns, console=Console(stderr=True), disable=hidden)


def _follow(actor: Actor, ids: list[str], progress: Progress) -> dict[str, Any]:
    """Wait for each delivery's first outcome. Its retries could take days."""
    task = progress.add_task("Sending", total=len(ids))
    totals: Counter[str] = Counter()
    for start in range(0, len(ids), replays.CHUNK_SIZE):
        chunk = DeliveryFilter(ids=tuple(ids[start : start + replays.CHUNK_SIZE]))
        while (outcomes := deliveries.count_outcomes(actor, chunk))["waiting"]:
            db.session.commit()
            progress.update(task, completed=start + outcomes.total() - outcomes["waiting"])
            time.sleep(POLL_SECONDS)
        totals += outcomes
        progress.update(task, completed=totals.total())
    return {"sent": totals["sent"], "failed_again": totals["failed_again"]}
