import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from kvrelay.engine.device import weight_arena
from kvrelay.engine.device.weight_arena import WeightArena
from tests.support.engines import generate, make_engine
from tests.support.needs import need_compiler

HOLDER = """
import sys, torch
from kvrelay.engine.device.weight_arena import WeightArena
arena = WeightArena()
arena.zeros((1000,), torch.int32).fill_(int(sys.argv[1]))
arena.share()
print(flush=True)
sys.stdin.read()
"""


def mapping_of(tensor):
    """The permissions and the inode of the mapping that holds the tensor."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, permissions, _, _, inode = line.split()[:5]
        start, stop = (int(address, 16) for address in span.split("-"))
        if start <= tensor.data_ptr() < stop:
            return permissions, int(inode)
    raise LookupError


def stored(arena, value):
    tensor = arena.zeros((1000,), torch.int32).fill_(value)
    arena.share()
    return tensor


def test_equal_weights_are_shared_with_another_process_and_outlive_it():
    arenas, value = [WeightArena() for _ in range(3)], os.getpid()
    command, pipe = [sys.executable, "-c", HOLDER, str(value)], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe) as holder:
        holder.stdout.readline()
        same, other = stored(arenas[0], value), stored(arenas[1], value + 1)
        held = {link.stat().st_ino for link in Path(f"/proc/{holder.pid}/fd").iterdir()}
        holder.kill()
    permissions, inode = mapping_of(same)
    assert (permissions, inode in held) == ("r--s", True)
    assert mapping_of(other)[1] not in held
    assert (same.unique().item(), other.unique().item()) == (value, value + 1)
    assert mapping_of(stored(arenas[2], value))[1] == inode


def test_another_accounts_slab_is_not_trusted(monkeypatch):
    first, second = WeightArena(), WeightArena()
    theirs = stored(first, 7)
    slabs = list(map(os.dup, weight_arena._open_slabs()))
    monkeypatch.setattr(weight_arena, "_open_slabs", lambda: slabs)
    monkeypatch.setattr(os, "geteuid", lambda: 12345)
    assert mapping_of(stored(second, 7)) != ("r--s", mapping_of(theirs)[1])
    for fd in slabs:
        os.close(fd)


def test_weights_stay_private_where_files_may_only_be_small():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (32 << 20, limits[1]))
    try:
        tensor = stored(WeightArena(), 7)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (mapping_of(tensor), tensor.unique().item()) == (("rw-p", 0), 7)


@pytest.mark.parametrize("platform", ["linux", "darwin"])
def test_tensors_keep_their_content_across_slabs(monkeypatch, platform):
    monkeypatch.setattr(weight_arena, "_MIN_SLAB_BYTES", 1000)
    monkeypatch.setattr(sys, "platform", platform)
    sizes, arenas = [1, 999, 1000, 1001, 5, 3 << 20, 64, 7], [WeightArena(), WeightArena()]
    for arena in arenas:
        tensors = [arena.zeros((size,), torch.uint8).add_(size % 251) for size in sizes]
        arena.share()
        assert [tensor.unique().item() for tensor in tensors] == [size % 251 for size in sizes]


@pytest.mark.parametrize("quantization", [None, "q8_0"])
def test_a_prefill_and_a_decode_engine_share_their_layers(tiny, monkeypatch, quantization):
    need_compiler()
    zeros, made = WeightArena.zeros, []
    # Small slabs then grow with the model, as those of a model of several gigabytes do.
    monkeypatch.setattr(weight_arena, "_MIN_SLAB_BYTES", 1000)
    monkeypatch.setattr(WeightArena, "zeros", lambda *args: made.append(zeros(*args)) or made[-1])
    model = tiny(tie_word_embeddings=False, vocab_size=8000)
    settings = {"dtype": "bfloat16", "quantization": quantization}
    prefill = make_engine(model, prefill_only=True, **settings)
    num_layer_matrices = len(made) - 1  # The first is the embedding.
    decode = make_engine(model, **settings)
    inodes = [mapping_of(tensor)[1] for tensor in made]
    assert inodes[1 : 1 + num_layer_matrices] == inodes[-num_layer_matrices:]
    assert inodes[0] == inodes[1 + num_layer_matrices]
    del prefill
    assert len(generate(decode, [[1, 2, 3]], 2)[0]) == 2
