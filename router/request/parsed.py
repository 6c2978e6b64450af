"""A request that is ready to run: its jobs, and how to present their output.

A *job* is one choice of the request, as the router sends it to a worker.
"""

from dataclasses import dataclass, replace

from kvrelay.router.output.choice_output import ChoiceOutput
from kvrelay.router.output.echo import PromptEcho
from kvrelay.router.output.logprobs import LogprobsFormat
from kvrelay.router.request.grammar.schema_checks import SchemaRule
from kvrelay.router.routing.prompt import HashedPrompt
from kvrelay.router.teams.team import Team
from kvrelay.router.workers.job import Job


@dataclass(frozen=True)
class Choice:
    """One entry of the reply's `choices`: its job, and what turns the job's tokens into text."""

    index: int  # Its position in the reply, counted over all prompts.
    job: Job
    output: ChoiceOutput


@dataclass(frozen=True)
class PromptChoices:
    """One prompt of a request, with its `n` choices."""

    hashed: HashedPrompt
    choices: list[Choice]
    echo: PromptEcho | None


@dataclass(frozen=True)
class ReplyOptions:
    """The fields of a request that shape its reply but not its tokens."""

    is_chat: bool
    streams: bool
    usage_at_end: bool  # `stream_options.include_usage`
    usage_in_every_chunk: bool  # `stream_options.continuous_usage_stats`
    with_token_ids: bool
    logprobs_format: LogprobsFormat | None


@dataclass(frozen=True)
class ParsedRequest:
    """All that the router needs to serve a request. The body, which may be large, is not kept."""

    prompts: list[PromptChoices]
    reply_options: ReplyOptions
    schemas: list[SchemaRule]  # The JSON schemas in the jobs' grammar, for `SchemaChecker`.
    team: Team

    @property
    def num_choices(self) -> int:
        return sum(len(prompt.choices) for prompt in self.prompts)

    def use_fallbacks(self, rules: list[SchemaRule]) -> None:
        """Replace each of `rules` with its fallback, in the grammar that all the jobs share."""
        if not rules:
            return
        jobs = [choice.job for prompt in self.prompts for choice in prompt.choices]
        fallbacks = {rule.text: rule.fallback for rule in rules}
        lines = (line.partition(": ") for line in jobs[0].params.grammar.split("\n"))
        grammar = "\n".join(name + colon + fallbacks.get(text, text) for name, colon, text in lines)
        params = replace(jobs[0].params, grammar=grammar)
        for job in jobs:
            job.params = params
