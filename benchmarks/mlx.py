"""Compares the prefill and decode rates of `--device mlx` with mlx-lm's, on the same checkpoint.

It needs the `mlx` extra and `pip install mlx-lm`, and its numbers mean something only on a Mac.
Both sides decode greedily from random prompts. kvrelay's step includes its scheduler, and saves the
new KV to its pool.
"""

import argparse
import gc
import importlib
import random
from collections.abc import Callable
from importlib.util import find_spec
from statistics import median

from benchmarks.harness import MODEL, print_table
from benchmarks.stepping import joint_rate, run_together
from kvrelay.common.config.settings import EngineSettings, ModelSettings
from kvrelay.common.model.source import ModelSource, open_model
from kvrelay.engine.factory import load_engine
from kvrelay.engine.sampling.params import SamplingParams

# Maps prompts to tokens per second: of the prompts, and of the outputs.
Measure = Callable[[list[list[int]]], tuple[float, float]]


def load_kvrelay(source: ModelSource, args: argparse.Namespace, overlap: str) -> Measure:
    num_tokens = max(args.batches) * (args.prompt_tokens + args.output_tokens + 32)
    settings = EngineSettings(device="mlx", overlap_schedule=overlap, max_total_tokens=num_tokens)
    engine = load_engine(source, settings)

    def measure(prompts: list[list[int]]) -> tuple[float, float]:
        arrivals_s = run_together(engine, prompts, SamplingParams(args.output_tokens))
        prefill_s = max(times_s[0] for times_s in arrivals_s)
        return sum(map(len, prompts)) / prefill_s, joint_rate(arrivals_s)

    return measure


def load_mlx_lm(source: ModelSource, args: argparse.Namespace) -> Measure:
    mlx_lm = importlib.import_module("mlx_lm")
    model, tokenizer = mlx_lm.load(str(source.folder))
    tokenizer.eos_token_ids = set()

    def measure(prompts: list[list[int]]) -> tuple[float, float]:
        length = args.output_tokens
        if len(prompts) == 1:  # mlx-lm has a loop of its own for one stream.
            *_, stats = mlx_lm.stream_generate(model, tokenizer, prompts[0], max_tokens=length)
        else:
            stats = mlx_lm.batch_generate(model, tokenizer, prompts, max_tokens=length).stats
        if stats.generation_tokens != len(prompts) * length:
            raise SystemExit("mlx-lm ended an output early")
        return stats.prompt_tps, stats.generation_tps

    return measure


def median_rates(measure: Measure, vocab_size: int, args: argparse.Namespace) -> dict[str, float]:
    rates: dict[str, float] = {}
    dice = random.Random(0)
    for batch in args.batches:
        _warm_up, *rounds = (
            measure([dice.choices(range(vocab_size), k=args.prompt_tokens) for _ in range(batch)])
            for _ in range(1 + args.rounds)
        )
        prefill, decode = map(median, zip(*rounds, strict=True))
        rates |= {f"Prefill, batch {batch}": prefill, f"Decode, batch {batch}": decode}
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a folder, or a Hugging Face repository")
    parser.add_argument("--prompt-tokens", type=int, default=1024)
    parser.add_argument("--output-tokens", type=int, default=128)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--rounds", type=int, default=3, help="the median round is reported")
    args = parser.parse_args()
    if not find_spec("mlx_lm"):
        raise SystemExit("this benchmark needs: ./run setup mlx && .venv/bin/pip install mlx-lm")
    source = open_model(ModelSettings(args.model))
    loaders: list[Callable[[], Measure]] = [
        lambda: load_kvrelay(source, args, "off"),
        lambda: load_kvrelay(source, args, "on"),
        lambda: load_mlx_lm(source, args),
    ]
    columns = []
    for load in loaders:
        columns.append(median_rates(load(), source.config.vocab_size, args))
        gc.collect()  # Frees the weights before the next copy is loaded.
    _, ours, theirs = columns
    rows = [
        [name, *(f"{rates[name]:.1f}" for rates in columns), f"{ours[name] / theirs[name]:.2f}x"]
        for name in ours
    ]
    print_table(
        ["Tokens per second", "kvrelay without overlap", "kvrelay", "mlx-lm", "Ratio"], rows
    )


if __name__ == "__main__":
    main()
