"""A request, ready to run: its jobs, and how to present what they make."""

from dataclasses import dataclass

from kvrelay.proto.worker_pb2 import Job
from kvrelay.router.output.choice_output import ChoiceOutput, PromptEcho
from kvrelay.router.output.logprobs import LogprobsFormat
from kvrelay.router.request.schema_checks import SchemaRule
from kvrelay.router.routing.prompt import HashedPrompt


@dataclass(frozen=True)
class Choice:
    index: int  # In the reply.
    job: Job
    output: ChoiceOutput


@dataclass(frozen=True)
class PromptChoices:
    """The `n` choices of one prompt."""

    prompt: HashedPrompt
    choices: list[Choice]
    echo: PromptEcho | None


@dataclass(frozen=True)
class ReplyOptions:
    is_chat: bool
    streams: bool
    usage_at_end: bool
    usage_throughout: bool
    with_token_ids: bool
    logprobs: LogprobsFormat | None


@dataclass(frozen=True)
class ParsedRequest:
    """It keeps nothing of the body, which may be large."""

    groups: list[PromptChoices]
    style: ReplyOptions
    schemas: list[SchemaRule]  # Those in its jobs' grammar.

    @property
    def num_choices(self) -> int:
        return sum(len(group.choices) for group in self.groups)
