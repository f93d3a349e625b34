"""Builds the Flask app. It connects to nothing."""

import importlib
import os
from collections.abc import Mapping

from flask import Flask
from flask_migrate import Migrate

from app import blueprints, cli
from app.database import db, init_database
from app.errors import SetupError
from app.logs import configure_logs
from app.redis_client import init_redis
from app.resources import resource_dir
from app.settings import load_settings


def create_app(environ: Mapping[str, str] = os.environ) -> Flask:
    settings = load_settings(environ)
    configure_logs(settings.log_format, settings.log_level)
    app = Flask(
        __name__, template_folder=resource_dir("templates"), static_folder=resource_dir("static")
    )
    key, *fallbacks = settings.secret_keys
    app.config.update(SETTINGS=settings, SECRET_KEY=key, SECRET_KEY_FALLBACKS=fallbacks)
    init_database(app, settings)
    init_redis(app, settings.redis_url)
    Migrate(app, db, directory=str(resource_dir("migrations")))
    blueprints.register(app)
    cli.register(app)
    for name in settings.extensions:
        try:
            importlib.import_module(name)
        except ImportError as error:
            raise SetupError(f"RESTANTE_EXTENSIONS: {error}. Install it, or take it out.") from None
    return app
