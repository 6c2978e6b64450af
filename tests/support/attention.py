"""Random attention problems, for comparing a kernel with the torch version."""

import dataclasses
from itertools import accumulate, takewhile

import torch

from kvrelay.cache.layout import KVCacheSpec, pages_for
from kvrelay.engine.kernels.base import AttentionInputs
from kvrelay.engine.kernels.reference.int8_kv import Int8Pages
from kvrelay.engine.kernels.reference.kernels import TorchAttention
from kvrelay.engine.memory.pool import DevicePool

LAYER = 1


class Problem:
    """Sequences on scattered pages. All of the pool that they have not written holds NaN."""

    def __init__(self, lengths, heads, kv_heads, dim, page_size, dtype, device="cpu"):
        generator = torch.Generator().manual_seed(0)
        self.heads, self.device = heads, device
        self.group = KVCacheSpec("full", 3, kv_heads, dim, page_size, dtype)
        width = pages_for(max(lengths), page_size)
        self.pool = DevicePool(self.group, len(lengths) * width, torch.device(device)).tensor
        self.nan = -1 if dtype == "int8" else torch.nan  # Four bytes of -1 are a NaN scale.
        self.pool.fill_(self.nan)
        self.tables = torch.randperm(len(self.pool), generator=generator).view(-1, width).int()
        self.qkv = [
            torch.randn(n, (heads + 2 * kv_heads) * dim, generator=generator) for n in lengths
        ]
        self.angles = torch.rand(max(lengths), dim // 2, generator=generator) * 6

    def step(self, spans, dtype=torch.float32):
        """The inputs and the qkv of a step that computes `spans`: (sequence, start, stop)."""
        sizes = [stop - start for _, start, stop in spans]
        angles = torch.cat([self.angles[start:stop] for _, start, stop in spans]).double()
        tensors = [
            torch.tensor([0, *accumulate(sizes)]).int(),
            torch.tensor([stop for _, _, stop in spans]).int(),
            self.tables[[sequence for sequence, _, _ in spans]],
            angles.cos().float(),
            angles.sin().float(),
        ]
        on_device = (tensor.to(self.device) for tensor in tensors)
        qkv = torch.cat([self.qkv[sequence][start:stop] for sequence, start, stop in spans])
        single = len(list(takewhile(lambda size: size == 1, sizes)))
        inputs = AttentionInputs(self.pool, self.group, self.heads, *on_device, max(sizes), single)
        return inputs, qkv.to(self.device, dtype)

    def compare(self, make_attention, steps, window, tolerance, dtype=torch.float32, sinks=None):
        """Each step's pages and output must equal torch's. Pages behind the window become NaN."""
        twin = self.pool.clone()
        for spans in steps:
            inputs, qkv = self.step(spans, dtype)
            for sequence, start, _ in spans if window else []:
                gone = max(start + 1 - window, 0) // self.group.page_size
                pages = self.tables[sequence, :gone].to(self.device)
                self.pool[pages] = twin[pages] = self.nan
            oracle = TorchAttention(dataclasses.replace(inputs, pool=twin))
            both, close = (make_attention(inputs), oracle), {"atol": tolerance, "rtol": tolerance}
            for attention in both:
                attention.store(LAYER, qkv)
            if self.group.dtype == "int8":
                self._adopt_codes(twin)
            torch.testing.assert_close(self.pool, twin, equal_nan=True, **close)
            results = (each.attend(LAYER, qkv, window, sinks) for each in both)
            torch.testing.assert_close(*results, **close)

    def _adopt_codes(self, twin):
        """Check an int8 layer, and copy it to `twin`. A GPU's fused RoPE may move a code by one."""
        ours, theirs = (vars(Int8Pages(p[:, :, LAYER], self.group)) for p in (self.pool, twin))
        for name, view in ours.items():
            atol = 1 if name.endswith("codes") else 0
            torch.testing.assert_close(view, theirs[name], atol=atol, rtol=1e-5, equal_nan=True)
            theirs[name].copy_(view)


def usual_steps(lengths):
    """Half of each prompt, all but the last token together, then a decode step."""
    cuts = [(0, n // 2, n - 1, n) for n in lengths]
    return [
        [(i, at[step], at[step + 1]) for i, at in enumerate(cuts) if at[step] < at[step + 1]]
        for step in range(3)
    ]
