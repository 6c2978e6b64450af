"""Types from which the bodies of both APIs are built."""

from typing import Annotated, Any, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator

from kvrelay.router.request.body.bodies import JsonBody, field_error

Item = TypeVar("Item")
Items = Annotated[list[Item], Field(fail_fast=True)]  # Validation ends at the first bad item.

# Chat fields that change a reply in ways that these APIs cannot show, with their harmless values.
_CHAT_ONLY = {"n": 1, "logprobs": False, "top_logprobs": 0, "return_token_ids": False}


class AgentBody(JsonBody):
    """The fields that both APIs share. Undeclared fields go on to the chat request."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    model: str | None = None
    stream: bool | None = None
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    chat_template_kwargs: dict[str, Any] | None = None

    def common_chat_fields(self) -> dict[str, Any]:
        """The fields that a chat request takes as they are, such as `seed` and `cache_salt`."""
        extras = self.model_extra or {}
        for name, harmless in _CHAT_ONLY.items():
            if extras.get(name) not in (None, harmless):
                raise field_error(name, "is supported only by /v1/chat/completions")
        return {**extras, **{name: getattr(self, name) for name in AgentBody.model_fields}}


def by_type(union: Any, default: str | None = None) -> PlainValidator:
    """Validate an object as the model in `union` that its `type` names, or else `default` names.

    Unlike with pydantic's tagged unions, an error's location is then a real path in the body.
    """
    models: dict[str, type[BaseModel]] = {
        name: model
        for model in get_args(union) or [union]
        for name in get_args(model.model_fields["type"].annotation)
    }

    def validate(value: Any) -> BaseModel:
        if not isinstance(value, dict):
            raise ValueError("must be an object")
        name = value.get("type") or default
        if not isinstance(name, str) or name not in models:
            supported = ", ".join(map(repr, models))
            raise ValueError(f"the type {name!r:.60} is not supported. Use one of {supported}.")
        return models[name].model_validate({**value, "type": name})

    return PlainValidator(validate, json_schema_input_type=union)


def or_one_string(item: Any, key: str, **other_fields: str) -> BeforeValidator:
    """Let a string stand for a list of one `item`, which has the string under `key`."""
    return BeforeValidator(
        lambda value: [{**other_fields, key: value}] if isinstance(value, str) else value,
        json_schema_input_type=str | list[item],
    )
