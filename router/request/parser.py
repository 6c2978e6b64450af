"""From a request's body to its jobs. It takes time by the prompt, so it runs in a thread."""

import secrets
from collections.abc import Collection, Iterator
from functools import partial

import pydantic_core

from kvrelay.common.errors import InvalidRequestError
from kvrelay.common.model.source import ModelSource
from kvrelay.proto.worker_pb2 import Generation, Job
from kvrelay.router.output.choice_output import ChoiceOutput, PromptEcho
from kvrelay.router.output.detokenizer import Detokenizer, StopStrings
from kvrelay.router.output.logprobs import ChatLogprobs, CompletionLogprobs, LogprobsFormat
from kvrelay.router.output.tool_parser import ToolCallParser
from kvrelay.router.request import limits
from kvrelay.router.request.bodies import ChatBody, CompletionBody, StreamOptions, field_error
from kvrelay.router.request.chat_prompt import ChatPromptRenderer
from kvrelay.router.request.grammars import GrammarBuilder
from kvrelay.router.request.model_defaults import ModelDefaults
from kvrelay.router.request.parsed import Choice, ParsedRequest, PromptChoices, ReplyOptions
from kvrelay.router.request.tokenizer import Tokenizer
from kvrelay.router.routing.prompt import HashedPrompt

_DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's. Chat has no default but the context.
_COUNTED_SLICE_BYTES = 1 << 15
# Far more than cutting a text into slices can add to its tokens.
_COUNT_MARGIN_TOKENS = 1 << 16

AnyBody = CompletionBody | ChatBody


class RequestParser:
    def __init__(self, source: ModelSource) -> None:
        self._vocab_size = source.config.vocab_size
        self._context_length = source.context_length
        self._max_prompt_bytes = max(
            source.context_length * limits.MAX_PROMPT_BYTES_PER_TOKEN,
            limits.MAX_PROMPT_BYTES_AT_LEAST,
        )
        self._tokenizer = tokenizer = Tokenizer(source.folder, self._vocab_size, source.tokenizer)
        self._defaults = ModelDefaults.read(source.folder)
        self._chat = ChatPromptRenderer(tokenizer)
        self._tool_format = form = self._chat.tool_format
        self._grammars = GrammarBuilder(tokenizer, form)
        self._decode_with_markers = tokenizer.decoder_showing([form.opener, form.closer])

    def make(self, request_id: str, body: AnyBody) -> ParsedRequest:
        generation, style = self._generation(body), self._style(body)
        prompts = list(self._prompts(body, generation))
        lengths = [len(ids) for ids, _ in prompts]
        self._check_logprobs(body, generation, lengths)
        generation.grammar, schemas = self._grammars.make(body)
        n = body.n or 1
        _check_copies(generation, lengths, n)
        echoes = [self._echo(body, ids, text) if body.echoes else None for ids, text in prompts]
        _check_echoes([echo for echo in echoes if echo], n)
        groups: list[PromptChoices] = []
        for (ids, _), echo in zip(prompts, echoes, strict=True):
            shared = Job(prompt_ids=ids, cache_salt=body.cache_salt or "", generation=generation)
            choices = []
            for number in range(n):
                index, job = len(groups) * n + number, Job()
                job.CopyFrom(shared)
                job.request_id = f"{request_id}#{index}" if index else request_id
                job.generation.choice_index = number
                choices.append(Choice(index, job, self._output(body, job, style.logprobs, echo)))
            if echo and echo.logprobs:  # The first choice's scores serve them all.
                choices[0].job.generation.prompt_logprobs = generation.top_logprobs
            groups.append(
                PromptChoices(HashedPrompt.of(shared.prompt_ids, shared.cache_salt), choices, echo)
            )
        return ParsedRequest(groups, style, schemas)

    def _generation(self, body: AnyBody) -> Generation:
        self._check_ids(body.logit_bias or {}, "logit_bias")
        self._check_ids(stops := body.stop_token_ids or [], "stop_token_ids")
        how, least = self._defaults.under(body), body.min_tokens or 0
        generation = Generation(
            temperature=1.0 if how.temperature is None else how.temperature,
            top_k=1 if how.top_p == 0 else max(how.top_k or 0, 0),
            top_p=how.top_p or 1.0,
            min_p=how.min_p or 0,
            # Fixed here, so that every attempt draws the same tokens.
            seed=secrets.randbits(64) if body.seed is None else body.seed % 2**64,
            stop_token_ids={*stops, *([] if body.ignore_eos else self._tokenizer.eos_token_ids)},
            frequency_penalty=body.frequency_penalty or 0,
            presence_penalty=body.presence_penalty or 0,
            repetition_penalty=how.repetition_penalty or 1,
            min_tokens=least,
            logit_bias=body.logit_bias,
            top_logprobs=body.num_top_logprobs,
        )
        if body.token_limit is not None:
            generation.max_new_tokens = max(body.token_limit, 1)
        elif self._defaults.max_new_tokens:
            # As a budget it shrinks to what fits, since the client never asked for that many.
            generation.earlier_budget = max(self._defaults.max_new_tokens, least)
        elif isinstance(body, CompletionBody):
            generation.max_new_tokens = max(_DEFAULT_COMPLETION_TOKENS, least)
        return generation

    def _style(self, body: AnyBody) -> ReplyOptions:
        is_chat, vocabulary = isinstance(body, ChatBody), self._tokenizer.vocabulary
        logprobs: LogprobsFormat | None = None
        if body.num_top_logprobs is not None:
            vocabulary.require("logprobs")
            logprobs = ChatLogprobs(vocabulary) if is_chat else CompletionLogprobs(vocabulary)
        options = body.stream_options or StreamOptions()
        return ReplyOptions(
            is_chat=is_chat,
            streams=bool(body.stream),
            usage_at_end=bool(options.include_usage),
            usage_throughout=bool(options.continuous_usage_stats),
            with_token_ids=bool(body.return_token_ids),
            logprobs=logprobs,
        )

    def _prompts(self, body: AnyBody, how: Generation) -> Iterator[tuple[list[int], str | None]]:
        """Each one's tokens, and its text if it came as text."""
        is_chat = isinstance(body, ChatBody)
        batch = [self._render(body)] if isinstance(body, ChatBody) else body.prompt
        wanted, total = how.max_new_tokens or how.min_tokens or 1, 0
        for prompt in batch:
            ids = self._encode(prompt, not is_chat) if isinstance(prompt, str) else prompt
            if not ids:
                raise InvalidRequestError("the prompt is empty", "prompt")
            if 0 < (body.truncate_prompt_tokens or 0) < len(ids):
                cause = f"the prompt has {len(ids)} tokens, and cutting it is not supported"
                raise field_error("truncate_prompt_tokens", cause)
            if len(ids) + wanted > self._context_length:
                raise self._too_long(f"{len(ids)} tokens, with {wanted} to generate,")
            if (total := total + len(ids)) > max(limits.MAX_JSON_VALUES, self._context_length):
                raise field_error("prompt", f"the batch has over {limits.MAX_JSON_VALUES} tokens")
            self._check_ids(ids, "prompt")
            yield ids, prompt if isinstance(prompt, str) else None

    def _render(self, body: ChatBody) -> str:
        """A template copies its text many times and holds the GIL, so far too much is refused."""
        given = body.messages, body.offered_tools, body.documents, body.chat_template_kwargs
        # Twice a prompt's limit, since templates leave some things out, such as earlier thoughts.
        if (num_bytes := len(pydantic_core.to_json(given))) > 2 * self._max_prompt_bytes:
            raise self._too_long(f"{num_bytes} bytes")
        return self._chat.render(body)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """Tokenizing a text takes hundreds of times its size, so a long one is refused first."""
        if len(text) > self._context_length * self._tokenizer.longest_token:
            raise self._too_long(f"{len(text)} characters")
        most_bytes = self._max_prompt_bytes
        if len(text) > most_bytes or len(data := text.encode()) > most_bytes:
            raise self._too_long(f"over {most_bytes} bytes")
        self._refuse_far_too_many_tokens(data)
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def _refuse_far_too_many_tokens(self, text: bytes) -> None:
        """Counts tokens a slice at a time, until it is clear whether there are far too many."""
        tokens_left = self._context_length + _COUNT_MARGIN_TOKENS
        for start in range(0, len(text), _COUNTED_SLICE_BYTES):
            if len(text) - start <= tokens_left:  # A token has a byte or more.
                return
            piece = text[start : start + _COUNTED_SLICE_BYTES].decode(errors="ignore")
            tokens_left -= len(self._tokenizer.encode(piece, add_special_tokens=False))
            if tokens_left < 0:
                raise self._too_long(f"over {self._context_length} tokens")

    def _echo(self, body: AnyBody, ids: list[int], text: str | None) -> PromptEcho:
        tokenizer, scored = self._tokenizer, body.num_top_logprobs is not None
        logprobs = CompletionLogprobs(tokenizer.vocabulary) if scored else None
        if text is None:
            decoded = tokenizer.decode_all(ids)
            return PromptEcho(decoded, ids, partial(tokenizer.offsets_in_decoded, ids), logprobs)
        return PromptEcho(text, ids, partial(tokenizer.offsets_in_text, text), logprobs)

    def _output(
        self, body: AnyBody, job: Job, logprobs: LogprobsFormat | None, echo: PromptEcho | None
    ) -> ChoiceOutput:
        tools, continues = None, True
        if isinstance(body, ChatBody):
            continues = bool(body.continue_final_message)
            if names := {tool.function.name for tool in body.offered_tools}:
                parallel = body.parallel_tool_calls is not False
                tools = ToolCallParser(
                    self._tool_format, names, parallel=parallel, is_forced=body.must_call
                )
        decode = self._decode_with_markers if tools else self._tokenizer.decode
        if body.skip_special_tokens is False:
            decode = self._tokenizer.decode_all
        return ChoiceOutput(
            Detokenizer(decode, job.prompt_ids if continues else ()),
            StopStrings(body.stop or [], shows_stop=bool(body.include_stop_str_in_output)),
            frozenset(job.generation.stop_token_ids),
            job.generation.min_tokens,
            logprobs,
            tools,
            self._tokenizer.special_texts,
            offset=len(echo.text) if echo else 0,
            is_wanted=body.token_limit != 0,
        )

    def _check_logprobs(self, body: AnyBody, how: Generation, lengths: list[int]) -> None:
        """Bounds those that the router has to hold at once."""
        if body.num_top_logprobs is None:
            return
        held = sum(lengths) if body.echoes else 0
        if not body.stream:
            most = how.max_new_tokens or how.earlier_budget or self._context_length
            held += sum(min(most, self._context_length - length) for length in lengths)
        held *= (body.n or 1) * (body.num_top_logprobs + 1)
        if held > limits.MAX_HELD_LOGPROBS:
            raise field_error(
                "logprobs",
                f"the reply could hold {held} of them, over the limit of "
                f"{limits.MAX_HELD_LOGPROBS}. Ask for fewer, lower max_tokens or n, or stream.",
            )

    def _check_ids(self, ids: Collection[int], param: str) -> None:
        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token < self._vocab_size:
                raise field_error(
                    param,
                    f"token id {token} is out of range: ids go from 0 to {self._vocab_size - 1}",
                )

    def _too_long(self, size: str) -> InvalidRequestError:
        return InvalidRequestError(
            f"a prompt of {size} cannot fit in the context length of {self._context_length} "
            "tokens. Shorten the prompt or lower max_tokens.",
            "prompt",
        )


def _check_copies(generation: Generation, prompt_lengths: list[int], n: int) -> None:
    """Each choice's job has its own copy of the prompt, the grammar and the biases."""
    if len(generation.grammar) * len(prompt_lengths) * n > limits.MAX_GRAMMAR_BYTES:
        limit = f"{limits.MAX_GRAMMAR_BYTES >> 20} MiB"
        raise field_error("n", f"the schemas' size times the number of choices is over {limit}")
    if len(generation.logit_bias) * len(prompt_lengths) * n > limits.MAX_COPIED_BIASES:
        cause = f"its entries times the number of choices may be at most {limits.MAX_COPIED_BIASES}"
        raise field_error("logit_bias", cause)
    if n > 1 and sum(prompt_lengths) * n > limits.MAX_COPIED_TOKENS:
        raise field_error(
            "n", f"times the prompts' tokens may be at most {limits.MAX_COPIED_TOKENS}"
        )


def _check_echoes(echoes: list[PromptEcho], n: int) -> None:
    """The reply repeats each prompt `n` times, at no cost to the workers and all at once."""
    num_chars = n * sum(len(echo.text) for echo in echoes)
    num_prompt_logprobs = n * sum(len(echo.token_ids) for echo in echoes if echo.logprobs)
    for count, limit, unit in (
        (num_chars, limits.MAX_ECHO_CHARS, "characters"),
        (num_prompt_logprobs, limits.MAX_ECHO_SCORED_TOKENS, "tokens with logprobs"),
    ):
        if count > limit:
            cause = f"the reply would repeat {count} {unit}, over the limit of {limit}"
            raise field_error("echo", f"{cause}. Lower n, or split the batch.")
