"""Compares HiSparse with dense attention on equal device pools: streams, speed and quality."""

import argparse
import math
import random
import time
from pydoc_data.topics import topics
from statistics import mean, median
from typing import Any
from unittest import mock

from tokenizers import Tokenizer
from torch import Tensor

from benchmarks.engine import step
from benchmarks.harness import MODEL, print_table
from kvrelay.common.config.settings import EngineSettings, ModelSettings
from kvrelay.common.model.source import open_model
from kvrelay.engine.engine import Engine
from kvrelay.engine.factory import load_engine
from kvrelay.engine.sampling import cpu as cpu_sampler
from kvrelay.engine.sampling.params import SamplingParams
from kvrelay.engine.scheduler.request import Request

CONTEXT, TOP_K, PAGE = 4096, 1024, 16
STEPS, ROUNDS, OFFERED = 16, 7, 14
OUTPUT_TOKENS = STEPS * (ROUNDS + 1)
POOL_TOKENS = 4 * (CONTEXT + PAGE + OUTPUT_TOKENS)  # Room for four dense requests.
SCORED_TOKENS, TEXTS = 400, 4
HAYSTACKS, FACTS = 4, 10
_THINGS = "lantern harbor violin meadow copper falcon garden marble winter saddle".split()  # noqa: SIM905


class HiSparseBench:
    """A dense engine and a HiSparse engine, in that order, and the text to measure them on."""

    def __init__(self, threads: int) -> None:
        source = open_model(ModelSettings(MODEL))
        self.tokenizer = Tokenizer.from_file(str(source.folder / "tokenizer.json"))
        # Python's reference manual: real English, and on every machine.
        self.corpus = self.encode("\n".join(topics[name] for name in sorted(topics)))
        same: dict[str, Any] = {
            "device": "cpu",
            "threads": threads,
            "max_total_tokens": POOL_TOKENS,
            "speculative_algorithm": "off",
        }
        sparse = EngineSettings(
            enable_hisparse=True,
            hisparse_top_k=TOP_K,
            hisparse_device_buffer_size=TOP_K,
            hisparse_host_tokens=(OFFERED + 2) * (CONTEXT + 2 * OUTPUT_TOKENS),
            **same,
        )
        self.engines = [load_engine(source, each) for each in (EngineSettings(**same), sparse)]

    def encode(self, text: str) -> list[int]:
        ids: list[int] = self.tokenizer.encode(text).ids
        return ids

    def text(self, number: int, length: int) -> list[int]:
        start = number * (len(self.corpus) - CONTEXT - 1) // OFFERED
        return self.corpus[start : start + length]

    def start_streams(self, engine: Engine) -> int:
        """Submit more requests than fit, and return how many of them run."""
        is_sparse = engine.scheduler.kv_cache.residency.cache_is_on_host
        prompts = [self.text(number, CONTEXT + 1) for number in range(OFFERED)]
        for prompt in prompts if is_sparse else prompts[:4]:
            finish(engine, submit(engine, prompt, 1))  # Cache the prompt's KV first.
        for prompt in prompts:
            submit(engine, prompt, OUTPUT_TOKENS + 1)
        for _ in range(STEPS):
            step(engine)
        return len(engine.scheduler.started)

    def perplexity(self, engine: Engine) -> float:
        losses: list[float] = []
        for text in (self.text(3 * number, CONTEXT) for number in range(TEXTS)):

            def force(
                logits: Tensor, _: object, at: list[int], text: list[int] = text
            ) -> list[int]:
                losses.append(-float(logits[0].log_softmax(-1)[text[at[0]]]))
                return [text[at[0]]]

            with mock.patch.object(cpu_sampler, "sample", force):
                finish(engine, submit(engine, text[:-SCORED_TOKENS], SCORED_TOKENS))
        return math.exp(mean(losses))

    def recall(self, engine: Engine) -> float:
        """The share of facts, planted in a long text, that the model can repeat."""
        found = []
        for number in range(HAYSTACKS):
            rng, filler = random.Random(number), self.text(3 * number + 1, CONTEXT - 220)
            facts = {
                thing: str(rng.randint(10_000, 99_999)) for thing in rng.sample(_THINGS, FACTS)
            }
            haystack, part = [], len(filler) // FACTS
            for index, (thing, code) in enumerate(facts.items()):
                haystack += self.encode(f"\n\nThe secret code of the {thing} is {code}.\n\n")
                haystack += filler[index * part : (index + 1) * part]
            for thing, code in facts.items():
                question = self.encode(f"\n\nThe secret code of the {thing} is")
                answer = finish(engine, submit(engine, haystack + question, 7))
                found.append(code in self.tokenizer.decode(answer))
        return mean(found)


def submit(engine: Engine, prompt: list[int], max_new_tokens: int) -> Request:
    request = Request("", list(prompt), len(prompt), SamplingParams(max_new_tokens, temperature=0))
    request.replays_outputs = engine.scheduler.kv_cache.residency.is_lossy
    engine.scheduler.add(request)
    return request


def finish(engine: Engine, request: Request) -> list[int]:
    while not request.finish_reason:
        step(engine)
    return request.output_ids


def decode_rate(engine: Engine) -> float:
    started_s = time.perf_counter()
    return sum(step(engine) for _ in range(STEPS)) / (time.perf_counter() - started_s)


def speed_rows(bench: HiSparseBench) -> list[list[str]]:
    num_dense, num_sparse = map(bench.start_streams, bench.engines)
    before = bench.engines[1].swap_stats()
    rounds = [list(map(decode_rate, bench.engines)) for _ in range(ROUNDS)]
    dense, sparse = map(median, zip(*rounds, strict=True))
    hit, swapped = (
        now - then for now, then in zip(bench.engines[1].swap_stats(), before, strict=True)
    )
    for scheduler in (engine.scheduler for engine in bench.engines):
        for request in [*scheduler.started, *scheduler.waiting]:
            scheduler.remove(request)
    return [
        [
            "Concurrent requests",
            str(num_dense),
            str(num_sparse),
            f"{num_sparse / num_dense:.2f}x",
            "3x",
        ],
        [
            "Decode, tokens per second",
            f"{dense:.1f}",
            f"{sparse:.1f}",
            f"{sparse / dense:.2f}x",
            "2x",
        ],
        ["Hot-buffer hits", "", f"{hit / (hit + swapped):.0%}", "", ""],
    ]


def quality_rows(bench: HiSparseBench) -> list[list[str]]:
    dense, sparse = map(bench.perplexity, bench.engines)
    all_seen, some_seen = map(bench.recall, bench.engines)
    points = f"{100 * (some_seen - all_seen):+.1f} points"
    return [
        ["Perplexity", f"{dense:.2f}", f"{sparse:.2f}", f"{sparse / dense - 1:+.1%}", "+3%"],
        ["Planted facts recalled", f"{all_seen:.1%}", f"{some_seen:.1%}", points, "-5 points"],
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["speed", "quality"])
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    bench = HiSparseBench(args.threads)
    rows = speed_rows(bench) if args.only != "quality" else []
    rows += quality_rows(bench) if args.only != "speed" else []
    print_table(["", "Dense", "HiSparse", "Difference", "Target"], rows)


if __name__ == "__main__":
    main()
