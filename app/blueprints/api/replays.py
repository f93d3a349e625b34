from flask import Response, g

from app.blueprints.api.deliveries import Selection
from app.blueprints.api.wire import blueprint, body, page_reply, query, reply
from app.services import runs
from app.validation import Input


class NewReplay(Selection):
    rate: runs.Rate | None = None


class Pace(Input):
    rate: runs.Rate | None


@blueprint.post("/replays")
def start_replay() -> Response:
    asked = body(NewReplay)
    run = runs.start_run(g.actor, asked.filter(), asked.rate, asked.reason)
    return reply(runs.get_progress(g.actor, run.id).summary(), 202)


@blueprint.get("/replays")
def list_replays() -> Response:
    _, paging = query()
    return page_reply(runs.list_runs(g.actor, paging), runs.Progress.summary)


@blueprint.get("/replays/<id:run_id>")
def get_replay(run_id: str) -> Response:
    return reply(runs.get_progress(g.actor, run_id).summary())


@blueprint.patch("/replays/<id:run_id>")
def pace_replay(run_id: str) -> Response:
    runs.pace_run(g.actor, run_id, body(Pace).rate)
    return get_replay(run_id)


@blueprint.post(f"/replays/<id:run_id>/<any({', '.join(runs.COMMANDS)}):command>")
def command_replay(run_id: str, command: str) -> Response:
    body(Input)
    runs.command_run(g.actor, run_id, command)
    return get_replay(run_id)
