"""Checks a JSON object that a user wrote against a pydantic model, with one-line errors.

The engine must run without pydantic, so nothing that the engine imports may import this module
at its top.
"""

import json
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, Strict, ValidationError

Model = TypeVar("Model", bound=BaseModel)

_MAX_SHOWN_CHARS = 40


def _to_int_if_whole(value: Any) -> Any:
    is_whole = type(value) is float and value.is_integer() and abs(value) < 2**53
    return int(value) if is_whole else value


# An integer that may also be written as 3.0, but not as "3" or true.
WholeNumber = Annotated[int, Strict(), BeforeValidator(_to_int_if_whole)]


def validate_object(model: type[Model], given: dict[str, Any]) -> Model:
    """Build `model` from `given`, or raise a `ValueError` that names the first bad key.

    Give each field a `description` that completes "KEY must be ...". For a list field, also give
    a `title` that completes "each ... must be a whole number". Only lists of integers are
    supported.
    """
    try:
        return model.model_validate(given, strict=True)
    except ValidationError as error:
        first = error.errors()[0]
    key, *item_index = first["loc"]
    if first["type"] == "missing":
        raise ValueError(f"it has no {key}")
    if first["type"] == "extra_forbidden":
        raise ValueError(f"{key!r} is not one of the keys {', '.join(model.model_fields)}")
    field, shown = model.model_fields[str(key)], json.dumps(first["input"])[:_MAX_SHOWN_CHARS]
    if item_index:
        raise ValueError(f"each {field.title} must be a whole number, not {shown}")
    raise ValueError(f"{key} must be {field.description}, not {shown}")
