"""Mamba-2's convolution and scan in plain torch. CUDA uses this version too."""

from collections import defaultdict

import torch
import torch.nn.functional as F
from torch import Tensor

from kvrelay.engine.kernels.base import MambaWeights, RecurrenceInputs

# Tokens per chunk of the scan. A chunk's work is quadratic in its length, but fewer chunks save
# Python time.
_CHUNK_TOKENS = 128


class TorchRecurrence:
    """The `Recurrence` of one step. Sequences with equally many rows are computed as a batch."""

    def __init__(self, inputs: RecurrenceInputs) -> None:
        self._pool = inputs.pool
        by_count = defaultdict(list)
        for sequence, count in enumerate(inputs.row_counts):
            by_count[count].append(sequence)
        self._batches = []  # For each batch: rows as [sequence][token], sources and targets.
        for count, sequences in by_count.items():
            which = sequences if len(by_count) > 1 else slice(None)
            rows = inputs.query_starts[:-1][which, None]
            rows = rows + torch.arange(count, device=rows.device)
            self._batches.append((rows, inputs.sources[which], inputs.targets[which]))

    def __call__(self, layer: int, weights: MambaWeights, projected: Tensor) -> Tensor:
        shape, states = weights.shape, self._pool[:, layer]
        gates, rest = projected.float().tensor_split([shape.width], 1)
        out = torch.empty_like(gates)
        for rows, sources, targets in self._batches:
            before = states[sources].masked_fill_(sources[:, None] < 0, 0.0)
            out[rows], states[targets] = _advance(weights, before, rest[rows])
        return out * F.silu(gates)


def _advance(weights: MambaWeights, states: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Return the outputs and new states. `inputs` is [sequence][token][channels, time steps]."""
    shape, (sequences, tokens, _) = weights.shape, inputs.shape
    conv_state, ssm = states.tensor_split([shape.conv_state_items], 1)
    conv_state = conv_state.view(sequences, shape.taps - 1, shape.channels)
    history = torch.cat([conv_state, inputs[..., : shape.channels]], 1)
    taps = (history[:, at : at + tokens] * tap for at, tap in enumerate(weights.taps))
    mixed = F.silu(sum(taps, weights.tap_bias))
    steps = F.softplus(inputs[..., shape.channels :] + weights.step_bias)
    steps = steps.clamp(*shape.time_step_limit)

    # From here on, each tensor is [sequence][group][head of the group][token or state][...].
    def by_head(flat: Tensor, width: int) -> Tensor:
        return flat.reshape(sequences, tokens, shape.groups, -1, width).permute(0, 2, 3, 1, 4)

    x = by_head(mixed[..., : shape.width], shape.head_dim)
    b, c = (by_head(part, shape.state_size) for part in mixed[..., shape.width :].chunk(2, -1))
    ssm = ssm.view(*x.shape[:3], shape.state_size, shape.head_dim)
    parts = x * by_head(steps, 1), b, c, by_head(steps * weights.rates, 1)
    outputs = []
    for first in range(0, tokens, _CHUNK_TOKENS):
        y, ssm = _scan_chunk(ssm, *(part[..., first : first + _CHUNK_TOKENS, :] for part in parts))
        outputs.append(y)
    y = torch.cat(outputs, -2) + x * weights.skips.view(shape.groups, -1, 1, 1)
    new_states = torch.cat([history[:, tokens:].flatten(1), ssm.flatten(1)], 1)
    return y.permute(0, 3, 1, 2, 4).flatten(2), new_states


def _scan_chunk(ssm: Tensor, *parts: Tensor) -> tuple[Tensor, Tensor]:
    """Scan a chunk of tokens with matrix products. Return y and the state after the chunk.

    The result equals a loop over the tokens of ssm = ssm * exp(log_decay) + outer(b, x), followed
    by y = c @ ssm.
    """
    x, b, c, log_decays = parts
    # In float32, the difference of two long sums would lose the last few terms.
    total = log_decays.double().cumsum(-2)
    between = (total - total.mT).float().clamp(max=0).exp().tril()  # [token][earlier token]
    since_start = total.float().exp()
    y = (c @ b.mT * between) @ x + c @ ssm * since_start
    return y, ssm * since_start[..., -1:, :] + b.mT @ (x * between[..., -1, :, None])
