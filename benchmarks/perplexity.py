"""Measures a model's perplexity on real text, and what quantization adds to it.

As in llama.cpp's `llama-perplexity`, the text is cut into windows, each window is computed by
itself, and only the second half of each is scored. With --quantization or --kv-cache-dtype, the
model is also measured without those flags.
"""

import argparse
import math
import os
import re
import struct
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean

from tokenizers import Tokenizer

from benchmarks.engine import step
from benchmarks.harness import MODEL, new_parser, print_table
from kvrelay.common.config.flags import add_flags, flag_type, read_flags
from kvrelay.common.config.settings import EngineSettings, ModelSettings, number
from kvrelay.common.errors import KvrelayError
from kvrelay.common.machine import usable_cores
from kvrelay.common.model.source import ModelSource, open_model
from kvrelay.engine.factory import load_engine
from kvrelay.engine.sampling.params import SamplingParams
from kvrelay.engine.scheduler.request import Request

# How `llama-perplexity --save-all-logits` starts its file: a magic, the tokens of a window, the
# vocabulary's size and the number of windows. The windows' tokens follow, as int32.
_LOGITS_HEADER = struct.Struct("<8siii")


def cut_windows(tokens: list[int], bos: list[int], size: int, count: int) -> list[list[int]]:
    """The first `count` windows. A `bos` token, if any, replaces the first token of each."""
    if len(tokens) < size * count:
        sys.exit(f"the text has {len(tokens)} tokens, too few for {count} windows of {size}")
    return [bos + tokens[at + len(bos) : at + size] for at in range(0, size * count, size)]


def engine_perplexity(
    source: ModelSource, settings: EngineSettings, windows: list[list[int]]
) -> float:
    engine, size = load_engine(source, settings), len(windows[0])
    logprobs: list[float] = []
    for window in windows:
        request = Request("", list(window), size, SamplingParams(1, prompt_logprobs=0))
        engine.scheduler.add(request)
        while not request.finish_reason:
            step(engine)
        if len(request.prompt_logprobs) != size - 1:
            sys.exit(f"the engine did not score a window: {request.finish_reason}")
        logprobs += [each.logprob for each in request.prompt_logprobs[size // 2 :]]
    return math.exp(-fmean(logprobs))


def llama_perplexity(
    folder: Path, model: str, text: str, size: int, count: int, threads: int
) -> tuple[float, list[int]]:
    """Run `llama-perplexity`. Return its result, and the tokens that it made of the text.

    The program reveals its tokens only at the start of a large file of logits, so that file is a
    pipe, and the logits are dropped.
    """
    reader, writer = os.pipe()
    with tempfile.NamedTemporaryFile() as text_file, tempfile.TemporaryFile() as log:
        Path(text_file.name).write_text(text, encoding="utf-8")
        command = [
            *(folder / "llama-perplexity", "-m", model, "-f", text_file.name, "--no-escape"),
            *("-c", size, "-b", size, "--chunks", count, "-t", threads),
            *("--save-all-logits", f"/dev/fd/{writer}"),
        ]
        with (
            subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, pass_fds=[writer]),
            os.fdopen(reader, "rb") as logits,
        ):
            os.close(writer)
            start = logits.read(_LOGITS_HEADER.size + 4 * size * count)
            while logits.read(1 << 20):
                pass
        log.seek(0)
        output = log.read().decode(errors="replace")
    if not (result := re.search(r"Final estimate: PPL = ([\d.]+)", output)):
        sys.exit(f"llama-perplexity gave no result:\n{output[-2000:]}")
    num_tokens = size * _LOGITS_HEADER.unpack_from(start)[-1]
    return float(result[1]), list(struct.unpack_from(f"<{num_tokens}i", start, _LOGITS_HEADER.size))


def measure(args: argparse.Namespace) -> dict[str, float]:
    """Each perplexity by its label. The first is the one that the flags ask for."""
    size, count = args.window_tokens, args.windows
    source = open_model(ModelSettings(args.model, context_length=size + 1))
    settings = read_flags(args, EngineSettings)
    settings = replace(settings, max_total_tokens=settings.max_total_tokens or 4 * size + 1024)
    # Python's reference manual is real English, and is on every machine.
    manual = "\n".join(topics[name] for name in sorted(topics))
    text = args.text.read_text(encoding="utf-8-sig") if args.text else manual
    if not source.tokenizer:
        sys.exit(f"{args.model} has no tokenizer")
    tokenizer = Tokenizer.from_str(source.tokenizer)
    tokenizer.no_truncation()
    tokens, bos = tokenizer.encode(text).ids, tokenizer.encode("").ids[:1]
    windows, others = cut_windows(tokens, bos, size, count), {}

    if args.llama_bin:
        threads = settings.threads or usable_cores()
        others["llama.cpp"], theirs = llama_perplexity(
            args.llama_bin, args.model, text, size, count, threads
        )
        if theirs[0] != tokens[0]:
            sys.exit("llama.cpp and kvrelay disagree on whether a text starts with a BOS token")
        if theirs != tokens[: len(theirs)]:
            print("llama.cpp tokenizes the text differently. Both are measured on its tokens.")
            windows = cut_windows(theirs, bos, size, count)
    plain = replace(settings, quantization=None, kv_cache_dtype="auto")
    ours = engine_perplexity(source, settings, windows)
    if plain != settings:
        label = "kvrelay without --quantization and --kv-cache-dtype"
        others[label] = engine_perplexity(source, plain, windows)
    return {"kvrelay": ours, **others}


def parse_arguments(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = new_parser(__doc__)
    parser.add_argument("model", nargs="?", default=MODEL, help="a hub name, folder or GGUF file")
    parser.add_argument("--text", type=Path, help="a UTF-8 file, in place of Python's manual")
    parser.add_argument(
        "--windows", type=flag_type(number(int, 2, 1 << 20)), default=32, help="how many to score"
    )
    parser.add_argument(
        "--window-tokens", type=flag_type(number(int, 4, 1 << 20)), default=512, help="their size"
    )
    parser.add_argument(
        "--llama-bin", type=Path, metavar="DIR", help="also run DIR/llama-perplexity on the GGUF"
    )
    add_flags(parser.add_argument_group("the engine's flags"), EngineSettings)
    args = parser.parse_args(arguments)
    if args.llama_bin and not Path(args.model).is_file():
        parser.error("--llama-bin needs the path of a GGUF file as the model")
    return args


def main() -> None:
    args = parse_arguments()
    try:
        results = measure(args)
    except (KvrelayError, OSError, UnicodeDecodeError) as error:
        sys.exit(str(error))
    print_table(
        [f"{args.windows} windows of {args.window_tokens} tokens", "Perplexity", "kvrelay's ratio"],
        [
            [name, f"{each:.4f}", f"{results['kvrelay'] / each:.4f}"]
            for name, each in results.items()
        ],
    )


if __name__ == "__main__":
    main()
