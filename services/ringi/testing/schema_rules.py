"""The rules that each vendor sets for tool names and schemas.

These are written apart from the code that derives strict schemas, so that each checks the other.
"""

import re
from collections.abc import Iterator, Sequence

from ringi.core.base import Json
from ringi.testing.transcript import require
from ringi.testing.view import SeenTool

_NEITHER_TAKES = {"oneOf", "not", "if", "then", "else", "patternProperties", "prefixItems"}
_ANTHROPIC_REFUSES = _NEITHER_TAKES | {
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "maxItems", "uniqueItems"),
}
_OPENAI_REFUSES = _NEITHER_TAKES | {"allOf", "dependentRequired", "dependentSchemas"}


def check_anthropic(tools: Sequence[SeenTool], output: Json | None) -> None:
    strict = _strict_schemas(tools, output, longest_name=128)
    require(sum(tool.strict for tool in tools) <= 20, "At most 20 tools may be strict.")
    optional = unions = 0
    for name, schema in strict:
        for node, _ in _walk(name, schema, _ANTHROPIC_REFUSES, recursion=False):
            require(node.get("minItems", 0) <= 1, f"{name}: minItems may only be 0 or 1.")
            require(
                "anyOf" not in node or not node.keys() & {"type", "properties"},
                f"{name}: anyOf may not stand beside type or properties.",
            )
            optional += len(node.get("properties", {}).keys() - node.get("required", []))
            unions += "anyOf" in node or isinstance(node.get("type"), list)
    require(optional <= 24, f"Strict schemas have {optional} optional parameters; at most 24.")
    require(unions <= 16, f"Strict schemas have {unions} parameters with unions; at most 16.")


def check_openai(tools: Sequence[SeenTool], output: Json | None) -> None:
    for name, schema in _strict_schemas(tools, output, longest_name=64):
        require(schema.get("type") == "object", f"{name}: the root must be an object.")
        properties = values = 0
        for node, level in _walk(name, schema, _OPENAI_REFUSES, recursion=True):
            require(level <= 10, f"{name}: at most 10 levels of nesting.")
            require(
                node.get("properties", {}).keys() == set(node.get("required", [])),
                f"{name}: every property must be required.",
            )
            properties += len(node.get("properties", ()))
            values += len(node.get("enum", ()))
        require(properties <= 5000, f"{name}: at most 5,000 properties.")
        require(values <= 1000, f"{name}: at most 1,000 enum values.")


def _strict_schemas(
    tools: Sequence[SeenTool], output: Json | None, longest_name: int
) -> list[tuple[str, Json]]:
    for tool in tools:
        require(
            re.fullmatch(r"[a-zA-Z0-9_-]+", tool.name) and len(tool.name) <= longest_name,
            f"The tool name {tool.name!r} must be 1 to {longest_name} of a-z, A-Z, 0-9, _ and -.",
        )
        require(
            tool.schema.get("type") == "object"
            and not tool.schema.keys() & {"anyOf", "oneOf", "allOf"},
            f"{tool.name}: a tool's schema must be a plain object at its root.",
        )
    schemas = [(tool.name, tool.schema) for tool in tools if tool.strict]
    return [*schemas, ("The output schema", output)] if output else schemas


def _walk(name: str, root: Json, refused: set[str], recursion: bool) -> Iterator[tuple[Json, int]]:
    """Each node of a strict schema and its level, checked against the rules both vendors set."""
    pending: list[tuple[Json, int, tuple[str, ...]]] = [(root, 1, ())]
    while pending:
        node, level, within = pending.pop()
        if ref := node.get("$ref"):
            require(ref.startswith("#"), f"{name}: $ref may not point outside the schema.")
            require(recursion or ref not in within, f"{name}: a strict schema may not recurse.")
            if ref not in within:
                target = root
                for key in ref.split("/")[1:]:
                    target = target[key]
                pending.append((target, level, (*within, ref)))
            continue
        require(refused.isdisjoint(node), f"{name}: {sorted(refused & set(node))} is not allowed.")
        require(
            node.keys() & {"type", "anyOf", "allOf", "enum", "const"},
            f"{name}: every part of a strict schema needs a type.",
        )
        if node.get("type") == "object" or "properties" in node:
            closed = node.get("additionalProperties") is False
            require(closed, f"{name}: every object needs additionalProperties: false.")
        yield node, level
        inner = [*node.get("properties", {}).values(), *filter(None, [node.get("items")])]
        pending += [(child, level + 1, within) for child in inner]
        pending += [(b, level, within) for b in (*node.get("anyOf", ()), *node.get("allOf", ()))]
