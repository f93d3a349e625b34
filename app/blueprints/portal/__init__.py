"""The portal: a tenant's users, within their tenant."""

from flask import Blueprint

from app.blueprints.pages import mount_shared_pages

blueprint = Blueprint("portal", __name__, url_prefix="/portal")
mount_shared_pages(blueprint)
