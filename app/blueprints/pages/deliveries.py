"""The list of deliveries, a delivery's page, replay and CSV."""

import codecs
from itertools import chain

from flask import (
    Blueprint,
    Response,
    flash,
    g,
    redirect,
    render_template,
    request,
    stream_with_context,
)
from flask.typing import ResponseReturnValue

from app.blueprints.pages.access import needs, page_url, wants_fragment
from app.blueprints.pages.formatting import counted, viewer_zone
from app.errors import Conflict, Invalid
from app.services import channels, deliveries, export, messages, replay, tenants
from app.services.actors import Permission
from app.services.filters import FILTER_NAMES, DeliveryFilter, filled, parse_filter
from app.services.paging import Paging
from app.settings import current_settings
from app.times import iso

blueprint = Blueprint("deliveries", __name__, url_prefix="/deliveries")


def _filter() -> DeliveryFilter:
    return parse_filter(g.actor, request.args, viewer_zone())


@blueprint.get("")
@needs(Permission.READ)
def index() -> str:
    paging = Paging(cursor=request.args.get("cursor"))
    return render_template(
        "deliveries/index.html",
        page=deliveries.list_deliveries(g.actor, _filter(), paging),
        filters=filled(request.args, FILTER_NAMES),
        tenants=tenants.tenant_names(g.actor),
        channels=channels.list_channels(g.actor, Paging(500)).items,
    )


@blueprint.get("/<id:delivery_id>")
@needs(Permission.READ)
def show(delivery_id: str) -> str:
    row = deliveries.get_delivery(g.actor, delivery_id)
    return render_template(
        "deliveries/show.html",
        row=row,
        message=messages.get_message(g.actor, row.delivery.message_id),
        attempts=deliveries.attempts_of(row.delivery),
    )


@blueprint.post("/<id:delivery_id>/replay")
@needs(Permission.REPLAY)
def replay_one(delivery_id: str) -> ResponseReturnValue:
    try:
        replay.replay_one(g.actor, delivery_id)
        notice = "Queued again."
    except Conflict as refusal:
        notice = refusal.message
    if wants_fragment():
        row = deliveries.get_delivery(g.actor, delivery_id)
        return render_template("deliveries/_row.html", row=row, notice=notice)
    flash(notice)
    return redirect(page_url("deliveries.show", delivery_id=delivery_id), 303)


@blueprint.route("/replay", methods=["GET", "POST"])
@needs(Permission.REPLAY)
def replay_matching() -> ResponseReturnValue:
    where, filters = _filter().until_now(), filled(request.args, FILTER_NAMES)
    if request.method == "GET":
        assert where.until
        return render_template(
            "deliveries/confirm.html",
            forecast=replay.forecast(g.actor, where),
            filters=filters | {"to": iso(where.until)},
        )
    result = replay.replay_matching(g.actor, where)
    flash(f"Replayed {counted(result.replayed, 'delivery')}; skipped {result.skipped.total():,}.")
    return redirect(page_url("deliveries.index"), 303)


@blueprint.get("/export.csv")
@needs(Permission.READ)
def download() -> Response:
    where, limit = _filter(), current_settings().export_limit
    if deliveries.count_up_to(g.actor, where, limit + 1) > limit:
        raise Invalid(f"A download holds up to {limit:,} rows. Narrow the filter.")
    # Excel reads a file without the mark in the local code page.
    chunks = chain([codecs.BOM_UTF8], export.csv_chunks(g.actor, where))
    return Response(
        stream_with_context(chunks),
        mimetype="text/csv",
        headers={"Content-Disposition": 'attachment; filename="deliveries.csv"'},
    )
