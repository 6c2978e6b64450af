"""The GPU benchmark's whole path, on a CPU."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.random_llama import SHAPES
from benchmarks.stepping import joint_rate

ABSENT = ["ray", "zmq", "msgspec", "grpc", "transformers", "tokenizers", "httpx", "huggingface_hub"]


def test_it_reports_every_batch_with_nothing_but_the_engine_installed(tmp_path):
    for name in ABSENT:
        (tmp_path / f"{name}.py").write_text(f"raise ImportError('{name} is not installed')")
    flags = "--device cpu --shape tiny --variants default --batches 1 3 --context 20 --rounds 1"
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu", *flags.split(), "--prompt-tokens=40", "--steps=2"],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stderr
    assert re.search(r"^\| bf16 \|( [1-9][\d,]* \(\d+%\) \|){4}$", done.stdout, re.MULTILINE)


def test_the_large_shape_has_as_many_weights_as_llama_3_8b():
    shape = SHAPES["8b"]
    norms, embedding = (2 * shape.layers + 1) * shape.hidden, shape.vocabulary * shape.hidden
    assert shape.decode_bytes(1, 0) // 2 + embedding + norms == 8_030_261_248


def test_a_rate_counts_only_the_span_in_which_all_streams_decode():
    early, late = [0, 0.1, 0.2, 10, 11, 12, 13], [9, 10, 11, 12, 13, 13.1, 13.2]
    assert joint_rate([early, late]) == pytest.approx(2)
    with pytest.raises(SystemExit, match="never all decoded together"):
        joint_rate([early[:3], late])
