"""Checks of a set of sparse kernels: against torch's, and swap-in against a plain LRU."""

import dataclasses
import random

import torch

from kvrelay.engine.kernels.base import HotSlots
from kvrelay.engine.kernels.reference.sparse import TorchSparseKernels
from tests.support.attention import LAYER, Problem


def noise(*shape, device, dtype="float32"):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
    return values.to(device, getattr(torch, dtype))


def page_scores_equal_torch(kernels, dtype, device, tolerance):
    for heads, dim, size in [(3, 64, 16), (5, 24, 5), (1, 8, 32)]:
        lengths = [1, 2, 17, 70]
        problem = Problem(lengths, heads, 1, dim, size, dtype, device)
        problem.pool.copy_(noise(*problem.pool.shape, device=device))
        bounds, qkv = problem.step([(i, n - 1, n) for i, n in enumerate(lengths)])
        bounds = dataclasses.replace(bounds, lengths=bounds.lengths - 1)
        scores = torch.full((2, len(lengths), 70), torch.inf, device=device)
        for each, out in zip((kernels, TorchSparseKernels()), scores, strict=True):
            each.score_pages(bounds, LAYER, qkv, out)
        assert scores[0].isfinite().sum(1).tolist() == [0, 0, 15, 68]
        torch.testing.assert_close(*scores, atol=tolerance, rtol=tolerance)


def token_scores_and_attention_equal_torch(kernels, dtype, device, tolerance):
    memory = noise(30_000, device=device, dtype=dtype)[3:]
    for heads, dim, width in [(3, 20, 13), (70, 48, 32)]:
        queries, weights = noise(3, heads, dim, device=device), noise(3, heads, device=device)
        keys = (torch.randperm(220).view(2, -1) * (dim + 7)).to(device)
        row_sequences, lengths = torch.tensor([[0, 1, 1], [1, 110, 40]], device=device)
        known = torch.arange(110, device=device) < lengths[:, None]
        chosen, results = keys[row_sequences].where(known, -1), []
        for each in (kernels, TorchSparseKernels()):
            scores = each.score_tokens(queries, weights, memory, keys, row_sequences, lengths)
            results.append(
                [scores[known] / dim, each.attend_tokens(queries / 4, memory, chosen, width)]
            )
        torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)


def the_top_is_in_order_and_ties_go_to_the_earlier(kernels, dtype, device, tolerance):
    dice = random.Random(0)
    values = [-torch.inf, -2.5, -0.0, 0.0, 1e-30, 1.0, 3.0, torch.inf]
    rows = [dice.choices(values, k=40) for _ in range(41)]
    for count in (1, 7, 40):
        lengths = torch.arange(41, device=device)
        found = kernels.top_k_indices(torch.tensor(rows, device=device), lengths, count).tolist()
        for length, row in enumerate(rows):
            best = sorted(sorted(range(length), key=lambda i, row=row: -row[i])[:count])
            assert found[length] == best + [-1] * (count - len(best))


def swap_in_evicts_the_least_recently_used(kernels, dtype, device, tolerance):
    dice, units, width, sizes, books = random.Random(0), 12, 6, [4, 7], [2, 0]
    host = noise(2, 2 * units, width, device=device, dtype=dtype)
    pool = torch.full_like(host, torch.nan)

    def longs(values):
        return torch.tensor(values, device=device)

    state = [longs([[[value] * 9] * 3] * 2) for value in (-1, 0)]
    places = torch.randperm(2 * units).view(2, units).to(device)
    models, expected, counts = (
        [[(0, s, -1) for s in range(n)] for n in sizes],
        [0, 0],
        longs([0, 0]),
    )
    for clock in range(1, 16):
        wanted = [sorted(dice.sample(range(units), dice.randint(1, 4))) for _ in sizes]
        unfinished = [dice.choice([-1, own[-1]]) for own in wanted]
        for line, (model, own) in enumerate(zip(models, wanted, strict=True)):
            held = {unit: slot for _, slot, unit in model}
            unfinished[line] = -1 if unfinished[line] in held else unfinished[line]
            victims = iter(sorted(entry for entry in model if entry[2] not in own))
            for unit in own:
                slot, kept = (
                    held[unit] if unit in held else next(victims)[1],
                    unit != unfinished[line],
                )
                model[slot] = (clock, slot, unit) if kept else (0, slot, -1)
                expected[unit not in held] += kept
        hot = HotSlots(
            *(host.view(-1), pool.view(-1), host[0].numel(), width, width),
            *(places, places.flip(0)[:, :7].contiguous(), longs(sizes), longs(unfinished)),
            *(longs(books), *state, clock, counts),
        )
        asked = longs([own + [-1] * (4 - len(own)) for own in wanted])
        offsets, real = kernels.swap_in(hot, 1, asked), asked >= 0
        sources = places.gather(1, asked.clamp(min=0))
        assert torch.equal(pool[1, offsets[real]], host[1, sources[real]])
        assert (offsets[~real] == -1).all()
        for model, book in zip(models, books, strict=True):
            assert state[0][1, book, : len(model)].tolist() == [unit for _, _, unit in model]
        assert counts.tolist() == expected
    assert pool[0].isnan().all()


CHECKS = [
    page_scores_equal_torch,
    token_scores_and_attention_equal_torch,
    the_top_is_in_order_and_ties_go_to_the_earlier,
    swap_in_evicts_the_least_recently_used,
]
