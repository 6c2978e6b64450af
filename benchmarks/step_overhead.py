"""Measures the host's own time for a decode step of many streams, with the model stubbed out.

The scheduler, the runner, the page tables and the GPU's sampler run as they do on CUDA, on CPU
tensors. The layers, the output head and the sampling kernel do nothing.
"""

import argparse
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import mean
from unittest import mock

import torch
from torch import Tensor
from triton.runtime.jit import JITFunction

from benchmarks.random_llama import SHAPES, write_model
from benchmarks.tables import print_markdown
from kvrelay.common.config.settings import EngineSettings, ModelSettings
from kvrelay.common.model.source import open_model
from kvrelay.engine.backends.cuda import CudaBackend
from kvrelay.engine.factory import load_engine
from kvrelay.engine.layers.decoder import DecoderLayer
from kvrelay.engine.layers.embedding import EmbeddingAndHead
from kvrelay.engine.runner.cuda_graphs import ForwardPass
from kvrelay.engine.sampling.params import SamplingParams
from kvrelay.engine.scheduler.request import Request

_CPU = torch.device("cpu")


def _capture_nothing(runs: list[ForwardPass]) -> list[ForwardPass]:
    def replay_of(out: Tensor) -> Callable[[], Tensor]:
        return lambda: out

    return [replay_of(run()) for run in runs]


def _launch_nothing(kernel: JITFunction, *arguments: Tensor, **options: object) -> None:
    if kernel.__name__ == "sample":
        arguments[kernel.arg_names.index("out")].zero_()


def step_seconds(folder: Path, params: SamplingParams, args: argparse.Namespace) -> float:
    """The mean time of a decode step. A median would miss the few steps that allocate pages."""
    settings = EngineSettings(
        speculative_algorithm="off",
        max_total_tokens=args.streams * (args.context + params.max_new_tokens + 32),
        max_running_requests=args.streams,
        chunked_prefill_size=args.streams * args.context,
        overlap_schedule="on",
    )
    source, dice = open_model(ModelSettings(str(folder))), random.Random(0)
    engine = load_engine(source, settings, backend=CudaBackend(_CPU, _capture_nothing))
    for number in range(args.streams):
        length = args.context - number % settings.page_size
        prompt = dice.choices(range(engine.info.vocab_size), k=length)
        engine.scheduler.add(Request(str(number), prompt, length, params))
    times_s = []
    while engine.scheduler.waiting or engine.scheduler.started:
        started_s = time.perf_counter()
        engine.scheduler.start_queued_requests()
        completed = engine.run_batch() or []
        if sum(entry.samples for entry in completed) == args.streams:
            times_s.append(time.perf_counter() - started_s)
    return mean(times_s[4:-4])  # The first steps start the requests, and the last end them.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=128)
    parser.add_argument("--context", type=int, default=1024, help="at which decode starts")
    parser.add_argument("--steps", type=int, default=256, help="at least 16")
    args, shape = parser.parse_args(), SHAPES["tiny"]
    torch.set_num_threads(1)
    logits = torch.zeros(args.streams, shape.vocabulary)
    with (
        tempfile.TemporaryDirectory(prefix="kvrelay-") as folder,
        mock.patch.object(JITFunction, "run", _launch_nothing),
        mock.patch.object(DecoderLayer, "store", lambda layer, x, caches: x),
        mock.patch.object(DecoderLayer, "finish", lambda layer, x, stored, caches: x),
        mock.patch.object(EmbeddingAndHead, "logits", lambda ends, hidden: logits[: len(hidden)]),
    ):
        write_model(shape, args.context + args.steps, Path(folder), _CPU)
        greedy = SamplingParams(args.steps)
        sampled = SamplingParams(args.steps, temperature=0.8, top_p=0.95, repetition_penalty=1.1)
        rows = [
            [name, f"{step_seconds(Path(folder), params, args) * 1e3:.2f}"]
            for name, params in (("Greedy", greedy), ("Sampled and penalized", sampled))
        ]
    title = f"The host's time for a step of {args.streams} streams, from {args.context:,} tokens"
    print_markdown(title, ["Sampling", "Milliseconds per step"], rows)


if __name__ == "__main__":
    main()
