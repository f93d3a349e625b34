"""Puts an OpenAPI document into words, for the reference page."""

import json
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from markupsafe import Markup, escape

from app.blueprints.reference.schemas import Schema, name_in

_BOUNDS = {
    "maxLength": "up to {:,} characters",
    "minItems": "at least {:,}",
    "maxItems": "up to {:,} items",
    "maxProperties": "up to {:,} entries",
    "exclusiveMinimum": "above {:,}",
    "minimum": "from {:,}",
    "maximum": "up to {:,}",
}
_PARTS = {"items": "item", "propertyNames": "name", "additionalProperties": "value"}


@dataclass(frozen=True)
class Field:
    name: str
    type: Markup
    required: bool
    description: str
    rules: str


@dataclass(frozen=True)
class Call:
    method: str
    path: str
    spec: dict[str, Any]

    @property
    def body(self) -> dict[str, Any]:
        return dict(self.spec.get("requestBody", {}).get("content", {}).get("application/json", {}))


@dataclass(frozen=True)
class Reference:
    document: dict[str, Any]
    public_url: str

    @property
    def base_url(self) -> str:
        return self.public_url + str(self.document["servers"][0]["url"])

    def calls(self, tag: str) -> list[Call]:
        return [
            Call(method.upper(), path, spec)
            for path, methods in self.document["paths"].items()
            for method, spec in methods.items()
            if tag in spec["tags"]
        ]

    def objects(self) -> dict[str, Schema]:
        """The named schemas, but for the bodies that are shown with their calls and only there."""
        named = self.document["components"]["schemas"]
        calls = [call for tag in self.document["tags"] for call in self.calls(tag["name"])]
        bodies = {name_in(it) for call in calls if "$ref" in (it := call.body.get("schema", {}))}
        nested = json.dumps(named)
        return {
            name: schema
            for name, schema in named.items()
            if name not in bodies or f'/{name}"' in nested
        }

    def parameters(self, call: Call, place: str) -> list[Field]:
        return [
            self._field(it["name"], it | it["schema"], required=False)
            for it in call.spec["parameters"]
            if it["in"] == place
        ]

    def fields(self, schema: Schema) -> list[Field]:
        if "$ref" in schema:
            schema = self.document["components"]["schemas"][name_in(schema)]
        fields = [
            self._field(name, field, name in schema.get("required", ()))
            for name, field in schema.get("properties", {}).items()
        ]
        return sorted(fields, key=lambda field: not field.required)

    def curl(self, call: Call) -> str:
        path = re.sub(r"\{(\w+)\}", lambda name: f"${name[1].upper()}", call.path)
        example = call.body.get("example")
        implied = "POST" if example else "GET"
        method = "" if call.method == implied else f"-X {call.method} "
        lines = [f'curl {method}"{self.base_url}{path}"']
        if call.spec.get("security") != []:
            lines.append('-H "Authorization: Bearer $KEY"')
        if example:
            lines.append(f"-d {shlex.quote(json.dumps(example))}")
        return " \\\n  ".join(lines)

    def type_of(self, schema: Schema) -> Markup:
        if "$ref" in schema:
            return Markup('<a href="#{0}">{0}</a>').format(name_in(schema))
        if "anyOf" in schema:
            return Markup(" or ").join(dict.fromkeys(map(self.type_of, schema["anyOf"])))
        if "items" in schema:
            return "list of " + self.type_of(schema["items"])
        if schema.get("format") == "date-time":
            return Markup("time")
        return escape(schema.get("type", "string" if "enum" in schema else "any"))

    def rules(self, schema: Schema) -> str:
        text = "; ".join(dict.fromkeys(_rules(schema)))
        return text and f"{text[0].upper()}{text[1:]}."

    @staticmethod
    def prose(text: str) -> Markup:
        """Descriptions use no more of Markdown than `code`."""
        return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", str(escape(text))))

    def _field(self, name: str, schema: Schema, required: bool) -> Field:
        description = schema.get("description", "")
        return Field(name, self.type_of(schema), required, description, self.rules(schema))


def _rules(schema: Schema) -> Iterator[str]:
    for option in schema.get("anyOf", ()):
        yield from _rules(option)
    if "enum" in schema:
        values = ", ".join(f"`{value}`" for value in schema["enum"])
        yield f"one of {values}" if len(schema["enum"]) > 1 else f"always {values}"
    else:
        if "x-pattern-meaning" in schema:
            yield schema["x-pattern-meaning"]
        bounds = (words.format(schema[key]) for key, words in _BOUNDS.items() if key in schema)
        if bounded := " and ".join(bounds):
            yield bounded
    for key, part in _PARTS.items():
        if schema.get(key) and (inner := ", ".join(_rules(schema[key]))):
            yield f"each {part}: {inner}"
    if schema.get("default") is not None:
        yield f"by default `{json.dumps(schema['default'])}`"
    if schema.get("writeOnly"):
        yield "never shown again"
