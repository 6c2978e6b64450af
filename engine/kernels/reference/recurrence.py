"""Mamba-2 and Gated DeltaNet in plain torch. CUDA uses this version of Mamba-2 too."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from kvrelay.engine.kernels.base import DeltaNetWeights, MambaWeights, RecurrenceInputs

# Tokens per chunk of Mamba-2's scan. A chunk's work is quadratic in its length, but fewer chunks
# save Python time.
_CHUNK_TOKENS = 128
# Maps some sequences' states and inputs to their outputs and new states.
_Advance = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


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

    def mamba(self, layer: int, weights: MambaWeights, projected: Tensor) -> Tensor:
        gates, rest = projected.float().tensor_split([weights.shape.width], 1)
        return self._scan(layer, partial(_advance_mamba, weights), rest, gates) * F.silu(gates)

    def delta_net(
        self, layer: int, weights: DeltaNetWeights, projected: Tensor, controls: Tensor
    ) -> Tensor:
        shape, norm_weight = weights.shape, weights.norm_weight
        gates, rest = projected.float().tensor_split([shape.width], 1)
        inputs = torch.cat([rest, controls.float()], 1)
        out = self._scan(layer, partial(_advance_delta_net, weights), inputs, gates)
        heads = out.view(len(out), shape.heads, -1)
        normed = F.rms_norm(heads, norm_weight.shape, norm_weight, weights.norm_eps)
        return (normed.flatten(1) * F.silu(gates)).to(projected.dtype)

    def _scan(self, layer: int, advance: _Advance, inputs: Tensor, like: Tensor) -> Tensor:
        """Advance every sequence's state. The outputs have the shape of `like`."""
        out, states = torch.empty_like(like), self._pool[:, layer]
        for rows, sources, targets in self._batches:
            before = states[sources].masked_fill_(sources[:, None] < 0, 0.0)
            out[rows], states[targets] = advance(before, inputs[rows])
        return out


def _convolve(taps: Tensor, state: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Return the convolution of `inputs`, [sequence][token][channel], and its new flat state."""
    sequences, tokens, channels = inputs.shape
    history = torch.cat([state.view(sequences, len(taps) - 1, channels), inputs], 1)
    terms = [history[:, at : at + tokens] * tap for at, tap in enumerate(taps)]
    return sum(terms[1:], terms[0]), history[:, tokens:].flatten(1)


def _advance_delta_net(
    weights: DeltaNetWeights, states: Tensor, inputs: Tensor
) -> tuple[Tensor, Tensor]:
    """`inputs` is [sequence][token][channels, write strengths, time steps]."""
    shape, (sequences, tokens, _) = weights.shape, inputs.shape
    conv_state, state = states.tensor_split([shape.conv_state_items], 1)
    channels, strengths, steps = inputs.split_with_sizes([shape.channels, *[shape.heads] * 2], -1)
    mixed, conv_state = _convolve(weights.taps, conv_state, channels)
    key_width = shape.groups * shape.state_size
    queries, keys, values = F.silu(mixed).split_with_sizes([key_width, key_width, shape.width], -1)
    heads = torch.arange(shape.heads, device=inputs.device)
    per_group = shape.heads // shape.groups
    groups = heads % shape.groups if shape.has_interleaved_groups else heads // per_group

    def unit_vectors(flat: Tensor) -> Tensor:
        """Return [sequence][token][head][1][state], scaled to length 1."""
        vectors = flat.reshape(sequences, tokens, shape.groups, 1, -1)[:, :, groups]
        return vectors * (vectors.square().sum(-1, keepdim=True) + 1e-6).rsqrt()

    queries, keys = unit_vectors(queries) * shape.state_size**-0.5, unit_vectors(keys)
    values = values.reshape(sequences, tokens, shape.heads, 1, -1)
    decays = (F.softplus(steps + weights.step_bias) * weights.rates).exp()[..., None, None]
    strengths = strengths.sigmoid()[..., None, None]
    state, outputs = state.view(sequences, shape.heads, shape.state_size, -1), []
    for t in range(tokens):
        state = state * decays[:, t]
        state += keys[:, t].mT * ((values[:, t] - keys[:, t] @ state) * strengths[:, t])
        outputs.append((queries[:, t] @ state).flatten(1))
    return torch.stack(outputs, 1), torch.cat([conv_state, state.flatten(1)], 1)


def _advance_mamba(weights: MambaWeights, states: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """`inputs` is [sequence][token][channels, time steps]."""
    shape, (sequences, tokens, _) = weights.shape, inputs.shape
    conv_state, ssm = states.tensor_split([shape.conv_state_items], 1)
    mixed, conv_state = _convolve(weights.taps, conv_state, inputs[..., : shape.channels])
    mixed = F.silu(mixed + weights.tap_bias)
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
    new_states = torch.cat([conv_state, ssm.flatten(1)], 1)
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
