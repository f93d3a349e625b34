"""A tenant that has one of everything, and every route that could reach it."""

from app.database import db, run_alone
from tests.support.pipeline import fail


class World:
    def __init__(self, api):
        self.api = api
        channel = api.channel("https://their-host.example", "theirs")
        source = api.post("/sources", {"name": "their-source"})
        ids = api.send_many(3, "their.type", data="their-data", correlation_id="their-correlation")
        fail(ids[:2], error="their-error")
        # By the names that routes give their arguments.
        self.ids = {
            "channel_id": channel["id"],
            "source_id": source["id"],
            "delivery_id": ids[0],
            "message_id": api.delivery(ids[0])["message_id"],
        }
        self._marks = [api.id, *ids, *self.ids.values(), "globex", "theirs", "their-", "their."]

    def fill(self, text):
        return text.format(tenant=self.api.id, **self.ids)

    def assert_absent_from(self, text, where, asked=""):
        """A page may repeat what the visitor typed, and nothing else."""
        for mark in self._marks:
            assert mark not in text or mark in asked, f"{mark} shows at {where}"


def routes(app, prefix, ids):
    """Method, path, and whether the path holds an id, for each route under the prefix."""
    found = [
        (method, rule.build({name: ids[name] for name in rule.arguments})[1], bool(rule.arguments))
        for rule in app.url_map.iter_rules()
        if rule.rule.startswith(prefix) and not rule.endpoint.endswith("static")
        for method in sorted(rule.methods - {"HEAD", "OPTIONS"})
    ]
    assert found
    return found


def snapshot(tenant_id):
    """Every row that belongs to a tenant."""
    columns = {name: "tenant_id" for name, t in db.metadata.tables.items() if "tenant_id" in t.c}
    return {
        table: run_alone(
            f"SELECT row::text FROM {table} row WHERE {column} = %(id)s ORDER BY 1", id=tenant_id
        )
        for table, column in (columns | {"tenants": "id"}).items()
    }
