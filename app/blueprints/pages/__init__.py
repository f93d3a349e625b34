"""The views that the admin panel and the portal share. Services scope them by `g.actor`."""

from flask import Blueprint

from app.blueprints.pages import deliveries
from app.blueprints.pages.access import enter_area


def mount_shared_pages(area: Blueprint) -> None:
    area.before_request(lambda: enter_area(area.name))
    for pages in (deliveries,):
        area.register_blueprint(pages.blueprint)
