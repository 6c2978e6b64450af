"""What a tool's schema says about one parameter, for formats that do not quote their strings.

Nothing has validated the schema, so any keyword may have a value of any type.
"""

from collections.abc import Mapping
from typing import Any

ANNOTATIONS = frozenset({"title", "description", "default", "examples", "$comment", "deprecated"})
_MAX_VISITED_SCHEMAS = 64
_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def parameter_schema(arguments_schema: Mapping[str, Any], name: str) -> Any:
    properties = arguments_schema.get("properties")
    if isinstance(properties, dict) and name in properties:
        return properties[name]
    return arguments_schema.get("additionalProperties")


def is_written_unquoted(schema: Any) -> bool:
    """Whether a grammar lets the model write this parameter as plain text, and not as JSON.

    True for an unrestricted string, and for an `enum` of strings without `<`. Other keywords, such
    as `pattern`, can be enforced only on a string that is written as JSON.
    """
    if not isinstance(schema, dict) or schema.get("type") != "string":
        return False
    options = schema.get("enum", ["any"])
    has_plain_options = isinstance(options, list) and all(
        isinstance(option, str) and option and "<" not in option for option in options
    )
    return has_plain_options and bool(options) and schema.keys() <= ANNOTATIONS | {"type", "enum"}


def types_of(schema: Any, root: Mapping[str, Any]) -> set[str]:
    """The JSON types that `schema` names, with "number" for integers. Empty if it names none."""
    types: set[str] = set()
    pending = [schema]
    for _ in range(_MAX_VISITED_SCHEMAS):
        if not pending:
            break
        if not isinstance(schema := pending.pop(), dict):
            continue
        if named := schema.get("type"):
            types.update(map(str, named if isinstance(named, list) else [named]))
        else:
            values = [schema["const"]] if "const" in schema else _as_list(schema.get("enum"))
            types.update(_TYPE_NAMES[kind] for kind in set(map(type, values)))
        for keyword in ("anyOf", "oneOf", "allOf"):
            pending += _as_list(schema.get(keyword))[:_MAX_VISITED_SCHEMAS]
        if isinstance(reference := schema.get("$ref"), str):
            pending.append(_resolve(reference, root))
    return {"number" if name == "integer" else name for name in types}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _resolve(reference: str, root: Mapping[str, Any]) -> Any:
    found: Any = root
    for key in reference.split("/")[1:]:
        found = found.get(key) if isinstance(found, dict) else None
    return found
