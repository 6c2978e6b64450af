"""A request, ready to run: its jobs, and how to present what they make."""

from dataclasses import dataclass

from kvrelay.proto.worker_pb2 import Job
from kvrelay.router.logprobs import Logprobs
from kvrelay.router.output import Echo, Output
from kvrelay.router.prompt import Prompt
from kvrelay.router.schema_checks import SchemaRule


@dataclass(frozen=True)
class Choice:
    index: int  # In the reply.
    job: Job
    output: Output


@dataclass(frozen=True)
class Group:
    """The `n` choices of one prompt."""

    prompt: Prompt
    choices: list[Choice]
    echo: Echo | None


@dataclass(frozen=True)
class Style:
    is_chat: bool
    streams: bool
    usage_at_end: bool
    usage_throughout: bool
    with_token_ids: bool
    logprobs: Logprobs | None


@dataclass(frozen=True)
class Order:
    """It keeps nothing of the body, which may be large."""

    groups: list[Group]
    style: Style
    schemas: list[SchemaRule]  # Those in its jobs' grammar.

    @property
    def num_choices(self) -> int:
        return sum(len(group.choices) for group in self.groups)
