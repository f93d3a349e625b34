"""Real sweeper, worker and web processes, and a quicker way to make dead letters."""

import os
import sys
from pathlib import Path

import sqlalchemy as sa

from app.causes import Cause
from app.channels.outcome import Outcome, Verdict
from app.database import db, run_alone
from app.services import transitions
from tests.support.receiver import free_port
from tests.support.waiting import wait_for
from workers import web
from workers.local.children import Child

ROOT = Path(__file__).parents[2]


class Pipeline:
    def __init__(self, environ, log):
        self._environ, self._log, self._children = environ, log, []

    def spawn(self, *command, **settings):
        """Run `restante COMMAND`. Settings go without their RESTANTE_ prefix."""
        child = Child(
            command[0], self.command(*command), self.environ(**settings), self._log, stop_seconds=90
        )
        child.start()
        self._children.append(child)
        return child

    def command(self, *arguments):
        return [sys.executable, ROOT / "wsgi.py", *arguments]

    def environ(self, **settings):
        given = {f"RESTANTE_{name.upper()}": str(value) for name, value in settings.items()}
        return {"PATH": os.environ["PATH"], **self._environ, **given}

    def start(self, workers=1, **settings):
        self.sweeper = self.spawn("sweeper", **settings)
        self.workers = [self.spawn("worker", **settings) for _ in range(workers)]

    def serve(self, **settings):
        port = free_port()
        self.spawn("web", f"--port={port}", "--processes=1", **settings)
        wait_for(lambda: web.answers(f"http://127.0.0.1:{port}"))
        return f"http://127.0.0.1:{port}"

    def wait_until_drained(self):
        wait_for(lambda: count("jobs") == 0)

    @property
    def log(self):
        return self._log.read_text() if self._log.exists() else ""

    def kill(self):
        for child in self._children:
            child.kill()


def count(table, where="true"):
    return run_alone(f"SELECT count(*) FROM {table} WHERE {where}")[0][0]


def execute(statement, **parameters):
    db.session.execute(sa.text(statement), parameters)
    db.session.commit()


def fail(ids, cause=Cause.HTTP_5XX, error="HTTP 500 Internal Server Error"):
    """Dead-letter pending deliveries, for tests that are not about how they failed."""
    return _settle(ids, Outcome(Verdict.FAIL, cause, error))


def succeed(ids, provider_message_id=None):
    return _settle(ids, Outcome(Verdict.SENT, provider_message_id=provider_message_id))


def _settle(ids, outcome):
    connection = db.session.connection()
    leases = transitions.take_over(connection, ids)
    assert transitions.record(connection, [(lease, outcome) for lease in leases]) == len(ids)
    db.session.commit()
    return ids
