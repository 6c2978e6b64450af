"""The Triton kernels for Gated DeltaNet against the plain torch version."""

from dataclasses import replace

import pytest
import torch

from kvrelay.cache.layout import NO_PAGE
from kvrelay.common.model.config import RecurrentConfig
from kvrelay.engine.kernels.reference.recurrence import TorchRecurrence
from tests.support.delta_net import QWEN3_5, delta_net_step
from tests.support.marks import slow

pytestmark = pytest.mark.gpu

SMALL = RecurrentConfig((0,), 4, 24, 2, 12, 4, kind="delta_net")
INTERLEAVED = replace(SMALL, head_dim=40, state_size=48, taps=3, has_interleaved_groups=True)
TOLERANCES = {torch.float32: 2e-5, torch.float16: 5e-3, torch.bfloat16: 3e-2}


def compare(inputs, arguments):
    """The output and the whole pool must equal torch's. Returns the output."""
    from kvrelay.engine.kernels.triton.recurrence import TritonRecurrence

    twin = replace(inputs, pool=inputs.pool.clone())
    out, expected = (
        r.delta_net(*arguments) for r in (TritonRecurrence(inputs), TorchRecurrence(twin))
    )
    assert torch.equal(inputs.pool.isnan(), twin.pool.isnan())
    states = [pool.nan_to_num().flatten(1) for pool in (inputs.pool, twin.pool)]
    for ours, theirs in ((out.float(), expected.float()), states):
        assert ((ours - theirs).norm(dim=1) <= TOLERANCES[out.dtype] * theirs.norm(dim=1)).all()
    return out


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [(SMALL, torch.float32), slow(INTERLEAVED, torch.float32), slow(SMALL, torch.float16)],
)
def test_a_step_of_decodes_and_prefills_from_any_state_equals_torch(gpu, shape, dtype):
    # In place, from no state, and forked from a checkpoint that must stay as it is.
    decodes = [(1, 0, 0), (1, 1, 2)]
    prefills = [(gpu.size(700, 35), 1, 3), (2, 4, 4), (1, NO_PAGE, 5)]
    compare(*delta_net_step(shape, decodes + prefills, dtype, gpu.device))


@pytest.mark.slow
def test_the_heads_of_qwen3_5_equal_torch(gpu):
    shape = gpu.size(QWEN3_5, replace(QWEN3_5, heads=2, groups=1))
    sequences = [(1, NO_PAGE, 0), (gpu.size(2048, 64), 1, 1)]
    compare(*delta_net_step(shape, sequences, torch.bfloat16, gpu.device))


@pytest.mark.slow
def test_a_run_of_one_token_which_makes_all_keys_equal_stays_accurate(gpu):
    inputs, arguments = delta_net_step(SMALL, [(64, NO_PAGE, 0)], torch.float32, gpu.device)
    *_, projected, controls = arguments
    projected[1:] = projected[0]
    controls[:, : SMALL.heads] = 9  # Full write strength.
    compare(inputs, arguments)


def test_the_copies_that_pad_a_graph_advance_the_state_once_and_repeat_its_output(gpu):
    sequences = [(1, NO_PAGE, 0), *[(1, 1, 1)] * gpu.size(63, 2)]
    inputs, arguments = delta_net_step(SMALL, sequences, torch.float32, gpu.device)
    for rows in arguments[2:]:
        rows[2:] = rows[1]
    out = compare(inputs, arguments)
    assert (out[2:] == out[1]).all()
