"""The bodies of OpenAI requests, as pydantic models that validate them.

The names and docstrings of the bodies and their parts appear in /v1/openapi.json.
"""

import codecs
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from kvrelay.common.errors import InvalidRequestError
from kvrelay.router.request.body import limits
from kvrelay.router.request.body.chat_fields import (
    AllowedToolsChoice,
    Function,
    Message,
    NamedTool,
    ResponseFormat,
    Tool,
)
from kvrelay.router.request.body.constraints import ConstraintFields

# Unsupported fields that would change the answer, so they must not be ignored silently. Each is
# listed with the values at which it has no effect, which are accepted.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "suffix": ("",),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "web_search_options": (),
    # Extensions of vLLM, SGLang and other servers.
    "prompt_logprobs": (),
    "prompt_embeds": (),
    "lora_path": ("", []),
    "lora": ([],),
    "stop_regex": ("", []),
    "structural_tag": (),
    "logits_processors": ([],),
    "custom_logit_processor": ("",),
    "no_repeat_ngram_size": (0,),
    "typical_p": (1,),
    "top_a": (0,),
    "top_n_sigma": (-1, 0),
    "mirostat": (0,),
    "dry_multiplier": (0,),
    "xtc_probability": (0,),
    "dynatemp_range": (0,),
    "use_beam_search": (False,),
    "allowed_token_ids": ([],),
    "bad_words": ([],),
    "chat_template": ("",),
    # Fields that one of the two routes supports. This table only applies on the other route.
    "echo": (False,),
    "top_logprobs": (0,),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
}

TokenCount = Annotated[int, Field(ge=0, lt=2**31)]
TopLogprobs = Annotated[int, Field(ge=0, le=limits.MAX_TOP_LOGPROBS)]
Stops = Annotated[
    list[Annotated[str, Field(max_length=limits.MAX_STOP_LENGTH)]],
    Field(max_length=limits.MAX_STOP_STRINGS, fail_fast=True),
]
StopTokens = Annotated[list[int], Field(max_length=limits.MAX_STOP_TOKENS, fail_fast=True)]


def field_error(param: str, cause: str) -> InvalidRequestError:
    """An error that names the request's field `param`, in its message and in its `param`."""
    return InvalidRequestError(f"{param}: {cause}", param)


class StreamOptions(BaseModel):
    """When a streamed reply reports its usage."""

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class JsonBody(BaseModel):
    """A request body whose `parse` limits its size and reports errors by field."""

    @classmethod
    def parse(cls, data: bytes) -> Self:
        size = limits.check_structure(data)
        try:
            return cls.model_validate_json(data.removeprefix(codecs.BOM_UTF8), context=size)
        except ValidationError as failure:
            error = failure.errors(include_input=False)[0]
            param = ".".join(map(str, error["loc"]))[:256]
            cause = error["msg"].removeprefix("Value error, ")
            raise InvalidRequestError(f"{param or 'the body'}: {cause}", param or None) from None


class SamplingFields(BaseModel):
    """The sampling fields for which a model's generation_config.json may have defaults."""

    model_config = ConfigDict(allow_inf_nan=False)

    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)


class GenerationBody(JsonBody, SamplingFields, ConstraintFields):
    """The fields that completions and chat share. Null means the default."""

    model_config = ConfigDict(extra="allow")  # Unknown fields are ignored, unless `_UNSUPPORTED`.

    model: str | None = None
    n: int | None = Field(None, ge=1, le=limits.MAX_N)
    best_of: int | None = None
    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    min_tokens: TokenCount | None = None
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = None
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Stops | None = None
    stop_token_ids: StopTokens | None = None
    response_format: ResponseFormat | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = Field(None, ge=-1)  # -1 keeps all that fits.
    truncation_side: Literal["left", "right"] | None = None
    return_token_ids: bool | None = None
    cache_salt: str | None = Field(None, max_length=1024)
    priority: int | None = Field(None, ge=-limits.MAX_PRIORITY, le=limits.MAX_PRIORITY)

    # llama.cpp's and SGLang's names for fields above. If a request has both, the field above wins.
    n_predict: int | None = Field(None, ge=-2, lt=2**31)  # Below 0 means no limit.
    max_new_tokens: TokenCount | None = None
    min_new_tokens: TokenCount | None = None
    repeat_penalty: float | None = Field(None, ge=0.01, le=100)
    no_stop_trim: bool | None = None

    @model_validator(mode="after")
    def _apply_other_servers_names(self) -> Self:
        for name, value in (
            ("max_tokens", self.max_new_tokens),
            ("max_tokens", None if (self.n_predict or 0) < 0 else self.n_predict),
            ("min_tokens", self.min_new_tokens),
            ("repetition_penalty", self.repeat_penalty),
            ("include_stop_str_in_output", self.no_stop_trim),
        ):
            if value is not None and getattr(self, name) is None:
                setattr(self, name, value)
        return self

    @property
    def adds_special_tokens(self) -> bool:
        """Whether the tokenizer adds a BOS token, say. A chat template writes those itself."""
        return bool(self.add_special_tokens)

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    @field_validator("stop", mode="before", json_schema_input_type=str | Stops | None)
    @classmethod
    def _stop_as_a_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _limit_num_biases(cls, value: Any) -> Any:
        if isinstance(value, dict) and len(value) > limits.MAX_LOGIT_BIASES:
            raise ValueError(f"may have at most {limits.MAX_LOGIT_BIASES} entries")
        return value

    @classmethod
    def parse(cls, data: bytes) -> Self:
        body = super().parse(data)
        extras = body.model_extra or {}
        for name, harmless_values in _UNSUPPORTED.items():
            if extras.get(name) not in (None, *harmless_values):
                raise InvalidRequestError(f"{name} is not supported here. Leave it out.", name)
        if body.best_of not in (None, body.n or 1):
            raise field_error("best_of", "is supported only when it equals n")
        if body.token_limit == 0 and not body.echoes:
            name = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
            raise field_error(name, "must be at least 1, unless a completion has echo")
        if body.token_limit is not None and (body.min_tokens or 0) > body.token_limit:
            raise field_error("min_tokens", f"is more than the {body.token_limit} tokens allowed")
        body.check()
        return body

    @property
    def echoes(self) -> bool:
        return False

    def check(self) -> None:
        """Raise if the fields that only this route has contradict each other."""


class CompletionBody(GenerationBody):
    """The body of POST /v1/completions."""

    prompt: list[str] | list[list[int]]
    echo: bool | None = None
    logprobs: TopLogprobs | None = None

    @property
    def adds_special_tokens(self) -> bool:
        return self.add_special_tokens is not False

    @property
    def echoes(self) -> bool:
        return bool(self.echo)

    @property
    def num_top_logprobs(self) -> int | None:
        """How many of the likeliest tokens to report at each position. None: no logprobs."""
        return self.logprobs

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_not_zero(cls, value: Any) -> Any:
        return None if value is False else value

    @field_validator(
        "prompt", mode="plain", json_schema_input_type=str | list[int] | list[str] | list[list[int]]
    )
    @classmethod
    def _as_a_batch(cls, value: Any) -> Any:
        """Turn a single prompt into a batch of one."""
        is_batch = isinstance(value, list) and value and isinstance(value[0], str | list)
        batch = value if is_batch else [value]
        if len(batch) > limits.MAX_CHOICES:
            raise ValueError(f"a batch may have at most {limits.MAX_CHOICES} prompts")
        if all(isinstance(prompt, str) for prompt in batch) or all(
            isinstance(prompt, list) and set(map(type, prompt)) <= {int} for prompt in batch
        ):
            return batch
        raise ValueError("must be a string, a list of token ids, or a list of either")

    def check(self) -> None:
        if len(self.prompt) * (self.n or 1) > limits.MAX_CHOICES:
            raise field_error(
                "n", f"times the number of prompts may be at most {limits.MAX_CHOICES}"
            )


class ChatBody(GenerationBody):
    """The body of POST /v1/chat/completions."""

    messages: list[Message] = Field(min_length=1, fail_fast=True)
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None
    tools: Annotated[list[Tool], Field(max_length=limits.MAX_TOOLS, fail_fast=True)] | None = None
    tool_choice: Literal["none", "auto", "required"] | NamedTool | AllowedToolsChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = Field(None, max_length=32)
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    documents: Annotated[list[dict[str, Any]], Field(fail_fast=True)] | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    @property
    def num_top_logprobs(self) -> int | None:
        """How many of the likeliest tokens to report at each position. None: no logprobs."""
        return (self.top_logprobs or 0) if self.logprobs else None

    @property
    def offered_tools(self) -> list[Tool]:
        return [] if self.tool_choice == "none" else self.tools or []

    @property
    def chosen_names(self) -> set[str] | None:
        """The functions to which `tool_choice` limits the calls, or None if it names none."""
        if isinstance(choice := self.tool_choice, AllowedToolsChoice):
            return {tool.function.name for tool in choice.allowed_tools.tools}
        return {choice.function.name} if isinstance(choice, NamedTool) else None

    @property
    def callable_functions(self) -> dict[int, Function]:
        """The functions that the model may call, by their index in `tools`."""
        functions, names = (tool.function for tool in self.offered_tools), self.chosen_names
        return {
            at: each for at, each in enumerate(functions) if names is None or each.name in names
        }

    @property
    def must_call(self) -> bool:
        if isinstance(self.tool_choice, AllowedToolsChoice):
            return self.tool_choice.allowed_tools.mode == "required"
        return self.tool_choice not in (None, "none", "auto")

    @field_validator("tool_choice", mode="wrap")
    @classmethod
    def _one_error_for_the_union(cls, value: Any, validate: Any) -> Any:
        try:
            return validate(value)
        except ValidationError:
            options = "'none', 'auto', 'required' or a named function, or of type 'allowed_tools'"
            raise ValueError(f"must be {options}") from None

    def check(self) -> None:
        if (self.chat_template_kwargs or {}).get("chat_template"):
            raise field_error("chat_template_kwargs", "cannot hold a chat_template")
        if self.top_logprobs and not self.logprobs:
            raise field_error("top_logprobs", "needs logprobs to be true")
        if self.continue_final_message and self.add_generation_prompt:
            raise field_error("continue_final_message", "cannot go with add_generation_prompt")
        names = [tool.function.name for tool in self.tools or []]
        if len(set(names)) < len(names):
            raise field_error("tools", "two functions have the same name")
        if self.must_call and (not names or self.chosen_names == set()):
            raise field_error("tool_choice", "needs tools")
        if unknown := (self.chosen_names or set()).difference(names):
            raise field_error("tool_choice", f"{min(unknown)!r} is not among the tools")


class TokenizeBody(JsonBody):
    """The body of POST /tokenize: a `prompt`, or the fields of a chat request."""

    model: str | None = None
    prompt: str | None = None
    messages: list[Any] | None = None  # Validated as part of a `ChatBody`.
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class DetokenizeBody(JsonBody):
    """The body of POST /detokenize."""

    model: str | None = None
    tokens: Annotated[list[int], Field(fail_fast=True)]


AnyBody = CompletionBody | ChatBody
