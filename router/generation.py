"""From a request's body to a job, and from the job's tokens to text."""

import asyncio
import secrets
from dataclasses import dataclass

from kvrelay.common.errors import InvalidRequestError
from kvrelay.common.model_config import ModelSource
from kvrelay.proto.worker_pb2 import Generation, Job, Update
from kvrelay.router.detokenizer import Detokenizer, StopStrings
from kvrelay.router.schemas import ChatBody, CompletionBody
from kvrelay.router.tokenizer import Tokenizer

_DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's. Chat has no default but the context.


class JobMaker:
    def __init__(self, source: ModelSource, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = source.config.vocab_size
        self._context_length = source.context_length

    async def make(self, request_id: str, body: CompletionBody | ChatBody) -> Job:
        # In a thread, so that a long prompt stalls no stream.
        prompt_ids = await asyncio.to_thread(self._prompt_ids, body)
        default = None if isinstance(body, ChatBody) else _DEFAULT_COMPLETION_TOKENS
        max_tokens = body.max_completion_tokens or body.max_tokens or default
        if len(prompt_ids) + (max_tokens or 1) > self._context_length:
            raise self._too_long(f"{len(prompt_ids)} tokens, with {max_tokens or 1} to generate,")
        generation = Generation(
            max_new_tokens=max_tokens,
            temperature=1.0 if body.temperature is None else body.temperature,
            top_k=1 if body.top_p == 0 else max(body.top_k or 0, 0),
            top_p=body.top_p or 1.0,
            # Fixed here, so that every attempt draws the same tokens.
            seed=secrets.randbits(64) if body.seed is None else body.seed % 2**64,
            stop_token_ids=[] if body.ignore_eos else self._tokenizer.eos_token_ids,
            frequency_penalty=body.frequency_penalty or 0,
            presence_penalty=body.presence_penalty or 0,
            repetition_penalty=body.repetition_penalty or 1,
        )
        return Job(
            request_id=request_id,
            prompt_ids=prompt_ids,
            cache_salt=body.cache_salt or "",
            generation=generation,
        )

    def _prompt_ids(self, body: CompletionBody | ChatBody) -> list[int]:
        if isinstance(body, ChatBody):
            messages = [message.model_dump() for message in body.messages]
            text = self._tokenizer.render_chat(messages, body.chat_template_kwargs)
            ids = self._encode(text, add_special_tokens=False)
        elif isinstance(body.prompt, str):
            ids = self._encode(body.prompt, add_special_tokens=True)
        else:
            ids = body.prompt
        if not ids:
            raise InvalidRequestError("the prompt is empty", "prompt")
        for token in (min(ids), max(ids)):
            if not 0 <= token < self._vocab_size:
                raise InvalidRequestError(
                    f"token id {token} is out of range: ids go from 0 to {self._vocab_size - 1}",
                    "prompt",
                )
        return ids

    def _encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        if len(text) > self._context_length * self._tokenizer.longest_token:
            raise self._too_long(f"{len(text)} characters")
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def _too_long(self, size: str) -> InvalidRequestError:
        return InvalidRequestError(
            f"a prompt of {size} cannot fit in the context length of {self._context_length} "
            "tokens. Shorten the prompt or lower max_tokens.",
            "prompt",
        )


@dataclass(frozen=True)
class Delta:
    text: str
    token_ids: list[int]
    finish_reason: str | None


class Output:
    """One choice's text and usage. It outlives the attempts, so a retry repeats nothing."""

    def __init__(self, tokenizer: Tokenizer, job: Job, body: CompletionBody | ChatBody) -> None:
        continues = job.prompt_ids if isinstance(body, CompletionBody) else []
        self._detokenizer = Detokenizer(tokenizer.decode, continues)
        self._stops = StopStrings(body.stop or [])
        self._eos_token_ids = set(job.generation.stop_token_ids)
        self.prompt_tokens = len(job.prompt_ids)
        self.completion_tokens = 0
        self.cached_tokens = 0

    def add(self, update: Update) -> Delta:
        if not self.completion_tokens:
            self.cached_tokens = update.cached_tokens
        text, token_ids = "", []
        for token in update.token_ids:
            token_ids.append(token)
            if token not in self._eos_token_ids:
                text += self._stops.add(self._detokenizer.add(token))
            if self._stops.stopped:
                break
        if update.finish_reason and not self._stops.stopped:
            text += self._stops.add(self._detokenizer.flush()) + self._stops.flush()
        self.completion_tokens += len(token_ids)
        return Delta(
            text, token_ids, "stop" if self._stops.stopped else update.finish_reason or None
        )
