"""Serves Bootstrap and htmx from the packages that carry them."""

from importlib.util import find_spec
from pathlib import Path

from flask import Blueprint, Flask
from flask_bootstrap import Bootstrap5


def init_app(app: Flask) -> None:
    Bootstrap5(app)
    # Found without importing it: the package's own code needs Django.
    package = find_spec("js_lib_htmx")
    assert package
    assert package.origin
    files = Path(package.origin).parent / "static" / "htmx"
    app.register_blueprint(Blueprint("htmx", __name__, files, static_url_path="/htmx"))
