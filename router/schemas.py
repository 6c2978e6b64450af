"""The bodies of OpenAI requests."""

import codecs
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from kvrelay.common.errors import InvalidRequestError

MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024

# Fields that would change the answer, each with the values at which it does not.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "prompt_logprobs": (),
    "logit_bias": ({},),
    "min_p": (0,),
    "min_tokens": (0,),
    "stop_token_ids": ([],),
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "function_call": ("none", "auto"),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "structured_outputs": (),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "modalities": (["text"],),
}

TokenCount = Annotated[int, Field(ge=1, lt=2**31)]


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class Body(BaseModel):
    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            return cls.model_validate_json(data.removeprefix(codecs.BOM_UTF8))
        except ValidationError as failure:
            error = failure.errors(include_input=False)[0]
            param = ".".join(map(str, error["loc"]))
            cause = error["msg"].removeprefix("Value error, ")
            raise InvalidRequestError(f"{param or 'the body'}: {cause}", param or None) from None


class GenerationBody(Body):
    """What completions and chat share. Null means the default. Unknown fields are ignored."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    model: str | None = None
    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]] | None = Field(
        None, max_length=MAX_STOP_STRINGS
    )
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    ignore_eos: bool | None = None
    return_token_ids: bool | None = None
    cache_salt: str | None = Field(None, max_length=1024)

    @field_validator("stop", mode="before")
    @classmethod
    def _one_stop_string(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @classmethod
    def parse(cls, data: bytes) -> Self:
        body = super().parse(data)
        for name, value in (body.model_extra or {}).items():
            asks_for_logprobs = name == "logprobs" and type(value) is int  # 0 is not False here.
            if asks_for_logprobs or value not in (None, *_UNSUPPORTED.get(name, (value,))):
                raise InvalidRequestError(f"{name} is not supported. Leave it out.", name)
        return body


class CompletionBody(GenerationBody):
    prompt: str | list[int]

    @field_validator("prompt", mode="plain")
    @classmethod
    def _one_prompt(cls, value: Any) -> str | list[int]:
        if isinstance(value, list) and value and isinstance(value[0], str | list):
            if len(value) > 1:
                raise ValueError("several prompts in one request are not supported")
            value = value[0]
        if isinstance(value, str) or (isinstance(value, list) and set(map(type, value)) <= {int}):
            return value
        raise ValueError("must be a string or a list of token ids")


class Message(BaseModel):
    model_config = ConfigDict(extra="allow")

    role: str = Field(pattern="^(system|developer|user|assistant|tool)$")
    content: str

    @model_validator(mode="before")
    @classmethod
    def _as_templates_expect(cls, message: Any) -> Any:
        role = message.get("role") if isinstance(message, dict) else None
        if role == "assistant" and message.get("content") is None:
            return {**message, "content": ""}
        return {**message, "role": "system"} if role == "developer" else message

    @field_validator("content", mode="before")
    @classmethod
    def _text_of_parts(cls, value: Any) -> Any:
        if not isinstance(value, list):
            return value
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in value):
            raise ValueError("only parts of type 'text' are supported")
        return "\n".join(part["text"] for part in value)


class ChatBody(GenerationBody):
    messages: list[Message] = Field(min_length=1)
    chat_template_kwargs: dict[str, bool | int | float | str | None] | None = None
