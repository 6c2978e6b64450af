"""The client that sends the loads of benchmarks/goodput.py, through the `openai` package.

A *lone* request has the server to itself. In the *overlap*, a long prompt arrives while streams are
decoding. A request is *good* if it meets the workload's latency limits.
"""

import asyncio
import random
import time
from dataclasses import replace

import openai

from benchmarks.goodput_rules import ReplyTiming, Workload, allowed_failures, has_failed, is_good

_HEAD_START = 4  # Tokens that each stream has when the overlap's prompt is sent.
# A request is assumed to be alone if the next one arrives later than this many times a lone
# request's duration.
_LONE_MARGIN = 1.25
_POLL_S = 0.25
_DISCONNECT_WAIT_S = 1.5  # llama-server looks for closed connections once a second.


class GoodputClient:
    """A client of one server, with a method for each load. Every prompt is new and random."""

    def __init__(
        self, api: openai.AsyncOpenAI, model: str, work: Workload, words: list[int], seed: int
    ) -> None:
        self._api, self._model, self._work = api, model, work
        self._words, self._rng = words, random.Random(seed)

    async def send(self, timing: ReplyTiming, input_tokens: int, output_tokens: int) -> None:
        """Send a new prompt, and fill in `timing` as the reply arrives."""
        prompt = self._rng.choices(self._words, k=input_tokens)
        sent_s, usage = time.perf_counter(), None
        try:
            stream = await self._api.completions.create(
                model=self._model,
                prompt=prompt,
                max_tokens=output_tokens,
                temperature=0,
                stream=True,
                stream_options={"include_usage": True},
                extra_body={"ignore_eos": True},
            )
            async with stream:
                async for chunk in stream:
                    if any(choice.text or not choice.finish_reason for choice in chunk.choices):
                        timing.arrivals_s.append(time.perf_counter() - sent_s)
                    usage = chunk.usage or usage
        except openai.APIError as error:
            timing.error = str(error)
            return
        counts = usage and (usage.prompt_tokens, usage.completion_tokens)
        if counts != (input_tokens, output_tokens):
            timing.error = f"{counts} tokens in and out, not {input_tokens, output_tokens}"
        elif not timing.arrivals_s:
            timing.error = "the reply has no text"
        else:
            timing.tokens = output_tokens

    async def warm_up(self) -> None:
        """Send a short request, which ends only once the server has dropped all earlier work."""
        await self.send(timing := ReplyTiming(), min(self._work.input_tokens, 48), 4)
        _check(timing)

    async def lone(self) -> ReplyTiming:
        await self.send(timing := ReplyTiming(), self._work.input_tokens, self._work.output_tokens)
        _check(timing)
        if len(timing.arrivals_s) < 0.9 * timing.tokens:
            raise RuntimeError(
                f"{timing.tokens} tokens came in {len(timing.arrivals_s)} chunks, "
                "so the gaps between chunks are not those between tokens"
            )
        return timing

    async def overlap(self) -> tuple[ReplyTiming, list[ReplyTiming]]:
        """Send a prompt while streams run. Return its timing, and theirs from that moment on."""
        work, streams = self._work, [ReplyTiming() for _ in range(self._work.streams)]
        lengths = work.stream_input_tokens, work.output_tokens + _HEAD_START
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(self.send(stream, *lengths)) for stream in streams]
            while any(len(stream.arrivals_s) < _HEAD_START for stream in streams):
                if any(task.done() for task in tasks):
                    break
                await asyncio.sleep(0.01)
            first_indices = [len(stream.arrivals_s) - 1 for stream in streams]
            await self.send(prompt := ReplyTiming(), work.input_tokens, 2)
        for timing, first in zip(streams, first_indices, strict=True):
            del timing.arrivals_s[:first]
            _check(timing)
            if len(timing.arrivals_s) < 2:
                raise RuntimeError("a stream ended before the prompt came. Ask for longer outputs.")
        _check(prompt)
        return prompt, streams

    async def poisson(
        self, pauses_s: list[float], lone: ReplyTiming | None
    ) -> tuple[bool, list[ReplyTiming]]:
        """Send requests `pauses_s` apart. Return whether enough were good, and their timings.

        Stops as soon as too many have failed. When the server is idle, the next request is sent at
        once, since waiting would change nothing. If `lone` is given, a request that would have the
        server to itself is not sent, and gets that timing.
        """
        work, allowed = self._work, allowed_failures(len(pauses_s))
        timings: list[ReplyTiming] = []
        running: dict[asyncio.Task[None], tuple[ReplyTiming, float]] = {}
        failures, due_s = 0, 0.0

        def too_many_failed() -> bool:
            now_s = time.perf_counter()
            doomed = sum(
                has_failed(timing, now_s - at_s, work) for timing, at_s in running.values()
            )
            return failures + doomed > allowed

        try:
            for pause_s in pauses_s:
                if not running:
                    if lone and pause_s > _LONE_MARGIN * lone.arrivals_s[-1]:
                        timings.append(replace(lone, assumed=True))
                        continue
                    due_s = time.perf_counter()
                timings.append(timing := ReplyTiming())
                sending = self.send(timing, work.input_tokens, work.output_tokens)
                running[asyncio.create_task(sending)] = timing, time.perf_counter()
                due_s += pause_s
                while running and (left_s := due_s - time.perf_counter()) > 0:
                    done, _ = await asyncio.wait(running, timeout=min(left_s, _POLL_S))
                    for task in done:
                        task.result()
                        failures += not is_good(running.pop(task)[0], work)
                    if too_many_failed():
                        return False, timings
            return True, timings
        finally:
            if running:
                for task in running:
                    task.cancel()
                await asyncio.wait(running)
                await asyncio.sleep(_DISCONNECT_WAIT_S)
                await self.warm_up()


def _check(timing: ReplyTiming) -> None:
    if timing.error:
        raise RuntimeError(timing.error)
