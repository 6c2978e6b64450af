"""Turns a validated request body into a `ParsedRequest`, with one job for each choice.

A request has `n` *choices* for each prompt, and a *job* is one choice as it is sent to a worker.
"""

import secrets
from dataclasses import replace
from functools import partial

from kvrelay.common.config.settings import LatencyTargets
from kvrelay.router.output.choice_output import ChoiceOutput
from kvrelay.router.output.detokenizer import Detokenizer
from kvrelay.router.output.echo import PromptEcho
from kvrelay.router.output.logprobs import ChatLogprobs, CompletionLogprobs, LogprobsFormat
from kvrelay.router.output.reasoning_formats.base import Reasoning
from kvrelay.router.output.reasoning_parser import ReasoningParser
from kvrelay.router.output.stop_strings import StopStrings
from kvrelay.router.request.body import limits
from kvrelay.router.request.body.bodies import (
    AnyBody,
    ChatBody,
    CompletionBody,
    StreamOptions,
    field_error,
)
from kvrelay.router.request.chat_output import ChatOutputPlanner
from kvrelay.router.request.grammar.builder import GrammarBuilder
from kvrelay.router.request.model_defaults import ModelDefaults
from kvrelay.router.request.parsed import Choice, ParsedRequest, PromptChoices, ReplyOptions
from kvrelay.router.request.prompt.chat_prompt import ChatPromptRenderer
from kvrelay.router.request.prompt.encoder import EncodedPrompt, PromptEncoder
from kvrelay.router.request.prompt.template_probe import probe_template
from kvrelay.router.request.prompt.tokenizer import Tokenizer
from kvrelay.router.routing.prompt import HashedPrompt
from kvrelay.router.server_only_model import RouterModel
from kvrelay.router.teams.team import DEFAULT_TEAM, Team
from kvrelay.router.workers.job import Job, JobParams

_DEFAULT_COMPLETION_TOKENS = 16  # As at OpenAI. A chat's default is the rest of the context.


class RequestParser:
    """Parses requests for one model. A router has one, which its body-reading threads share."""

    def __init__(
        self,
        source: RouterModel,
        *,
        chat_template_file: str | None = None,
        tool_call_parser: str = "auto",
        reasoning_parser: str = "auto",
        targets: LatencyTargets | None = None,
    ) -> None:
        """Every job carries `targets`, the router's --ttft-target and --itl-target."""
        self._targets = targets or LatencyTargets()
        vocab_size, self._context_length = source.config.vocab_size, source.context_length
        tokenizer = Tokenizer(source.folder, vocab_size, source.tokenizer, chat_template_file)
        self.tokenizer = tokenizer
        self._defaults = ModelDefaults.read(source.folder)
        traits = probe_template(tokenizer, tool_call_parser, reasoning_parser)
        chat = ChatPromptRenderer(tokenizer, traits)
        self.encoder = PromptEncoder(tokenizer, chat, vocab_size, source.context_length)
        self._grammars = GrammarBuilder(tokenizer, traits.tool_format)
        self._chat_output = ChatOutputPlanner(tokenizer, traits)

    def parse(
        self, request_id: str, body: AnyBody, may_shrink: bool = False, team: Team = DEFAULT_TEAM
    ) -> ParsedRequest:
        """Build the request's jobs, or raise `InvalidRequestError`.

        Tokenizing a long prompt is slow, so call this in a thread. With `may_shrink`, a token limit
        that does not fit is lowered instead of refused.
        """
        max_new_tokens, output_limit = self._output_limits(body, may_shrink)
        params, options = self._job_params(body, max_new_tokens), self._reply_options(body)
        prompts = list(self.encoder.encode(body, max_new_tokens or params.min_tokens or 1))
        lengths, n = [len(prompt.token_ids) for prompt in prompts], body.n or 1
        self._check_held_logprobs(body, max_new_tokens or output_limit, lengths)
        reasoning = None
        if isinstance(body, ChatBody):
            reasoning = self._chat_output.reasoning(body, prompts[0].token_ids)
        grammar = self._grammars.build(body, reasoning)
        params = replace(
            params,
            grammar=grammar.text,
            grammar_field=grammar.param,
            plain_constraint=grammar.plain,
            # A server ends a grammar by its end token. Without that token, llama-server crashes.
            ignores_eos=bool(body.ignore_eos) and not grammar.text,
        )
        _check_job_sizes(params, lengths, n)
        echoes = [self._echo(body, prompt) if body.echoes else None for prompt in prompts]
        _check_echo_sizes([echo for echo in echoes if echo], n)
        cache_salt = team.cache_salt(body.cache_salt or "")
        parsed: list[PromptChoices] = []
        for prompt, echo in zip(prompts, echoes, strict=True):
            choices = []
            for choice_index in range(n):
                index = len(parsed) * n + choice_index
                job = Job(
                    request_id=f"{request_id}#{index}" if index else request_id,
                    prompt_ids=prompt.token_ids,
                    params=params,
                    choice_index=choice_index,
                    cache_salt=cache_salt,
                    output_limit=output_limit,
                    team=team.name,
                    priority=body.priority or 0,
                    targets=self._targets,
                )
                output = self._choice_output(body, job, options.logprobs_format, echo, reasoning)
                choices.append(Choice(index, job, output))
            if echo and echo.logprobs_format:  # Only the first job computes prompt logprobs.
                choices[0].job.prompt_logprobs = params.top_logprobs
            hashed = HashedPrompt.of(prompt.token_ids, cache_salt)
            parsed.append(PromptChoices(hashed, choices, echo))
        return ParsedRequest(parsed, options, grammar.schemas, team)

    def _output_limits(self, body: AnyBody, may_shrink: bool) -> tuple[int | None, int]:
        """Return the jobs' `max_new_tokens` and `output_limit`.

        A request is refused if its `max_new_tokens` does not fit. `output_limit` is a softer cap,
        which a worker may lower to what fits. No limit is None for the first, 0 for the second.
        """
        min_tokens = body.min_tokens or 0
        if body.token_limit is not None:
            return (None, body.token_limit) if may_shrink else (max(body.token_limit, 1), 0)
        if body.n_predict is not None:  # Here `n_predict` is negative, which means no limit.
            return None, 0
        if self._defaults.max_new_tokens:  # The model's default is soft: no client asked for it.
            return None, max(self._defaults.max_new_tokens, min_tokens)
        if isinstance(body, CompletionBody):
            return max(_DEFAULT_COMPLETION_TOKENS, min_tokens), 0
        return None, 0

    def _job_params(self, body: AnyBody, max_new_tokens: int | None) -> JobParams:
        """All of the jobs' parameters but the grammar."""
        logit_bias, stop_token_ids = body.logit_bias or {}, body.stop_token_ids or []
        self.encoder.check_token_ids(logit_bias, "logit_bias")
        self.encoder.check_token_ids(stop_token_ids, "stop_token_ids")
        eos_token_ids = [] if body.ignore_eos else self.tokenizer.eos_token_ids
        sampling = self._defaults.fill_in(body)
        return JobParams(
            max_new_tokens=max_new_tokens,
            min_tokens=body.min_tokens or 0,
            stop_token_ids=frozenset([*stop_token_ids, *eos_token_ids]),
            temperature=1.0 if sampling.temperature is None else sampling.temperature,
            top_k=1 if sampling.top_p == 0 else max(sampling.top_k or 0, 0),
            top_p=sampling.top_p or 1.0,
            min_p=sampling.min_p or 0,
            # The router fixes the seed, so that every attempt samples the same tokens.
            seed=secrets.randbits(64) if body.seed in (None, -1) else (body.seed or 0) % 2**64,
            frequency_penalty=body.frequency_penalty or 0,
            presence_penalty=body.presence_penalty or 0,
            repetition_penalty=sampling.repetition_penalty or 1,
            logit_bias=logit_bias,
            top_logprobs=body.num_top_logprobs,
            has_client_seed=body.seed not in (None, -1),
        )

    def _reply_options(self, body: AnyBody) -> ReplyOptions:
        is_chat, vocabulary = isinstance(body, ChatBody), self.tokenizer.vocabulary
        logprobs: LogprobsFormat | None = None
        if body.num_top_logprobs is not None:
            vocabulary.require("logprobs")  # Raises if the tokens' bytes are unknown.
            logprobs = ChatLogprobs(vocabulary) if is_chat else CompletionLogprobs(vocabulary)
        stream_options = body.stream_options or StreamOptions()
        return ReplyOptions(
            is_chat=is_chat,
            streams=bool(body.stream),
            usage_at_end=bool(stream_options.include_usage),
            usage_in_every_chunk=bool(stream_options.continuous_usage_stats),
            with_token_ids=bool(body.return_token_ids),
            logprobs_format=logprobs,
        )

    def _echo(self, body: AnyBody, prompt: EncodedPrompt) -> PromptEcho:
        tokenizer, (ids, text) = self.tokenizer, prompt
        has_logprobs = body.num_top_logprobs is not None
        logprobs = CompletionLogprobs(tokenizer.vocabulary) if has_logprobs else None
        if text is None:
            decoded = tokenizer.decode_all(ids)
            return PromptEcho(decoded, ids, partial(tokenizer.offsets_in_decoded, ids), logprobs)
        offsets = partial(tokenizer.offsets_in_text, text, body.adds_special_tokens)
        return PromptEcho(text, ids, offsets, logprobs)

    def _choice_output(
        self,
        body: AnyBody,
        job: Job,
        logprobs: LogprobsFormat | None,
        echo: PromptEcho | None,
        reasoning: Reasoning | None,
    ) -> ChoiceOutput:
        tool_parser, continues_prompt = None, True
        if isinstance(body, ChatBody):
            continues_prompt = bool(body.continue_final_message)
            tool_parser = self._chat_output.tool_parser(body)
        decode = self._chat_output.decoder(
            has_thoughts=bool(reasoning), has_calls=bool(tool_parser)
        )
        if body.skip_special_tokens is False:
            decode = self.tokenizer.decode_all
        return ChoiceOutput(
            Detokenizer(decode, job.prompt_ids if continues_prompt else ()),
            StopStrings(body.stop or [], shows_stop=bool(body.include_stop_str_in_output)),
            job.params.stop_token_ids,
            job.params.min_tokens,
            logprobs,
            ReasoningParser(reasoning) if reasoning else None,
            tool_parser,
            self.tokenizer.special_texts,
            offset=len(echo.text) if echo else 0,
            discards_tokens=body.token_limit == 0,
        )

    def _check_held_logprobs(self, body: AnyBody, max_tokens: int, lengths: list[int]) -> None:
        """Limit the logprobs that the router must hold at once. `max_tokens` is 0 if unset."""
        if body.num_top_logprobs is None:
            return
        num_tokens = sum(lengths) if body.echoes else 0
        if not body.stream:
            max_tokens = max_tokens or self._context_length
            num_tokens += sum(min(max_tokens, self._context_length - each) for each in lengths)
        num_held = num_tokens * (body.n or 1) * (body.num_top_logprobs + 1)
        if num_held > limits.MAX_HELD_LOGPROBS:
            raise field_error(
                "logprobs",
                f"the reply could hold {num_held} of them, over the limit of "
                f"{limits.MAX_HELD_LOGPROBS}. Ask for fewer, lower max_tokens or n, or stream.",
            )


def _check_job_sizes(params: JobParams, prompt_lengths: list[int], n: int) -> None:
    """Limit what `n` multiplies: each job is sent with its own prompt, grammar and biases."""
    num_jobs = len(prompt_lengths) * n
    if len(params.grammar) * num_jobs > limits.MAX_GRAMMAR_BYTES:
        limit = f"{limits.MAX_GRAMMAR_BYTES >> 20} MiB"
        raise field_error("n", f"the schemas' size times the number of choices is over {limit}")
    if len(params.logit_bias) * num_jobs > limits.MAX_COPIED_BIASES:
        cause = f"its entries times the number of choices may be at most {limits.MAX_COPIED_BIASES}"
        raise field_error("logit_bias", cause)
    if n > 1 and sum(prompt_lengths) * n > limits.MAX_COPIED_TOKENS:
        cause = f"times the prompts' tokens may be at most {limits.MAX_COPIED_TOKENS}"
        raise field_error("n", cause)


def _check_echo_sizes(echoes: list[PromptEcho], n: int) -> None:
    """Limit the echoed prompts, since the router produces all `n` copies of each at once."""
    num_chars = n * sum(len(echo.text) for echo in echoes)
    num_logprobs = n * sum(len(echo.token_ids) for echo in echoes if echo.logprobs_format)
    for count, limit, unit in (
        (num_chars, limits.MAX_ECHO_CHARS, "characters"),
        (num_logprobs, limits.MAX_ECHO_SCORED_TOKENS, "tokens with logprobs"),
    ):
        if count > limit:
            cause = f"the reply would repeat {count} {unit}, over the limit of {limit}"
            raise field_error("echo", f"{cause}. Lower n, or split the batch.")
