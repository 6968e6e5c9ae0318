"""OpenAI's strict mode has no optional properties: the model says null, and we take it out."""

from typing import Any

from ringi.core.base import Json
from ringi.planner.providers.strict import closed, described, nodes, types

_MOST_ENUM_VALUES = 1000
_MOST_ENUM_TEXT = 15_000
_MOST_TEXT = 120_000


def fitting(schema: Json) -> Json | None:
    """The closed form of a schema, if OpenAI can enforce it with its meaning intact."""
    form = closed(schema)
    if form is None:
        return None
    values = text = 0
    for node in nodes(form):
        properties, enum = node.get("properties", {}), node.get("enum", ())
        enum_text = sum(len(str(value)) for value in enum)
        values += len(enum)
        text += enum_text + sum(map(len, properties)) + len(str(node.get("const", "")))
        if len(enum) > 250 and enum_text > _MOST_ENUM_TEXT:
            return None
        for name, child in properties.items():
            # In an update, null may clear a field that absence leaves alone. With no default to
            # say what absence means, the model must keep both.
            if name not in node["required"] and _nullable(child) and "default" not in child:
                return None
    return form if values <= _MOST_ENUM_VALUES and text <= _MOST_TEXT else None


def all_required(form: Json) -> Json:
    """A closed form with every property required, and the optional ones nullable."""
    node = {key: value for key, value in form.items() if key != "default"}
    if "anyOf" in form:
        node["anyOf"] = [all_required(branch) for branch in form["anyOf"]]
    if "items" in form:
        node["items"] = all_required(form["items"])
    if "properties" in form:
        node["required"] = list(form["properties"])
        node["properties"] = {
            name: all_required(child if name in form["required"] else _or_null(child))
            for name, child in form["properties"].items()
        }
    default = form.get("default")
    return described(node, {} if default is None else {"default": default})


def without_nulls(value: Any, form: Json) -> Any:
    """The value as its closed form would have it, without the nulls that stood for absence."""
    if not isinstance(value, dict | list):
        return value
    if "anyOf" in form:
        branch: Json = next((b for b in form["anyOf"] if _resembles(value, b)), {})
        return without_nulls(value, branch)
    if isinstance(value, list):
        return [without_nulls(item, form.get("items", {})) for item in value]
    properties = form.get("properties", {})
    return {
        name: without_nulls(item, properties.get(name, {}))
        for name, item in value.items()
        if item is not None or not _null_is_absence(name, form)
    }


def _null_is_absence(name: str, form: Json) -> bool:
    child = form.get("properties", {}).get(name)
    if child is None or name in form["required"]:
        return False
    return not _nullable(child) or child.get("default") is None


def _nullable(node: Json) -> bool:
    if "anyOf" in node:
        return any(map(_nullable, node["anyOf"]))
    return "null" in types(node) and None in node.get("enum", [None])


def _or_null(node: Json) -> Json:
    if _nullable(node):
        return node
    outer = {key: node[key] for key in ("description", "default") if key in node}
    inner = {key: value for key, value in node.items() if key not in outer}
    return outer | {"anyOf": [*inner.get("anyOf", [inner]), {"type": "null"}]}


def _resembles(value: Any, node: Json) -> bool:
    """Whether a value was written for this branch of a union, going by keys and tags."""
    if "anyOf" in node:
        return any(_resembles(value, branch) for branch in node["anyOf"])
    if isinstance(value, list):
        return "items" in node and all(_resembles(item, node["items"]) for item in value)
    if isinstance(value, dict):
        properties = node.get("properties")
        return (
            properties is not None
            and properties.keys() >= value.keys() >= set(node["required"])
            and all(
                _resembles(item, properties[name])
                for name, item in value.items()
                if item is not None or not _null_is_absence(name, node)
            )
        )
    if value is None:
        return _nullable(node)
    return value in node.get("enum", [node.get("const", value)])
