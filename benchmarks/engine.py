"""Compares the engine's prefill and decode rates with llama.cpp's, on one thread.

The engine runs its real step, scheduler and sampler included.
"""

import random
import time
from collections.abc import Callable
from functools import partial
from statistics import median

from benchmarks.harness import MODEL, print_ratios
from benchmarks.llama_cpp import FLASH_ATTENTION, parse_arguments
from kvrelay.common.config.settings import EngineSettings, ModelSettings
from kvrelay.common.model.source import open_model
from kvrelay.common.program import configure_logging
from kvrelay.engine.engine import Engine
from kvrelay.engine.factory import load_engine
from kvrelay.engine.sampling.params import SamplingParams
from kvrelay.engine.scheduler.request import Phase, Request

CONTEXT, STEPS = 1024, 32


def new_engine() -> Engine:
    settings = EngineSettings(
        speculative_algorithm="off",
        device="cpu",
        dtype="bfloat16",
        threads=1,
        max_total_tokens=32768,
    )
    return load_engine(open_model(ModelSettings(MODEL)), settings)


def new_request(engine: Engine, num_tokens: int, max_new_tokens: int) -> Request:
    tokens = random.choices(range(engine.info.vocab_size), k=num_tokens)  # Never a cache hit.
    return Request("", tokens, num_tokens, SamplingParams(max_new_tokens))


def step(engine: Engine) -> int:
    engine.scheduler.start_queued_requests()
    return len(engine.run_batch() or [])


def prefill_rate(engine: Engine, num_tokens: int) -> float:
    """Prompt tokens per second, timed from the request's arrival to its first token."""
    request, started_s = new_request(engine, num_tokens, 1), time.perf_counter()
    engine.scheduler.add(request)
    while not request.finish_reason:
        step(engine)
    return num_tokens / (time.perf_counter() - started_s)


def start_streams(batch: int) -> Engine:
    """Return an engine in which `batch` requests with distinct prompts are decoding.

    The first requests generate a few tokens while the rest are prefilled.
    """
    engine = new_engine()
    requests = [new_request(engine, CONTEXT, CONTEXT) for _ in range(batch)]
    for request in requests:
        engine.scheduler.add(request)
    while any(request.phase is not Phase.DECODING for request in requests):
        step(engine)
    return engine


def decode_rate(engine: Engine) -> float:
    started_s = time.perf_counter()
    return sum(step(engine) for _ in range(STEPS)) / (time.perf_counter() - started_s)


def main() -> None:
    peer, rounds = parse_arguments(__doc__)
    configure_logging("engine")
    prefiller = new_engine()
    prefill_rate(prefiller, 256)  # A warm-up, as llama.cpp has one.
    cases: dict[str, tuple[Callable[[], float], Callable[[str], float], float]] = {}
    for length in (512, 2048):
        cases[f"Prefill, {length:,} tokens"] = (
            partial(prefill_rate, prefiller, length),
            partial(peer.prefill_rate, num_tokens=length),
            1.7,
        )
    for batch, target in ((1, 1.2), (16, 2.5)):
        cases[f"Decode, batch {batch}, context {CONTEXT:,}"] = (
            partial(decode_rate, start_streams(batch)),
            partial(peer.decode_rate, batch=batch, context=CONTEXT, steps=STEPS),
            target,
        )
    ours, theirs = {}, {}
    for name, (our_rate, their_rate, _) in cases.items():
        # Taking turns spreads the machine's noise over both engines.
        results = [[our_rate(), *map(their_rate, FLASH_ATTENTION)] for _ in range(rounds)]
        ours[name], *by_flash = map(median, zip(*results, strict=True))
        theirs[name] = max(by_flash)
        print(name, [[round(rate, 1) for rate in result] for result in results], flush=True)
    print_ratios("llama.cpp", ours, theirs, {name: case[2] for name, case in cases.items()})


if __name__ == "__main__":
    main()
