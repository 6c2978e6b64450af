"""Draws the chart of `kvrelay simulate --plot`, which compares several simulations."""

import io

import numpy as np
from matplotlib.figure import Figure

from kvrelay.drills.simulator.simulation import SimulationResult

_DASHES = ("-", "--", ":", "-.")


def draw(results: list[SimulationResult], kind: str) -> bytes:
    """Return the image's bytes: bars of the main figures, above each run's TTFT distribution.

    `kind` is the image format: png, svg or pdf.
    """
    runs = [result.figures for result in results]
    labels = [_label(run["policy"], run["workers"], run["decode_workers"]) for run in runs]
    policies = list(dict.fromkeys(run["policy"] for run in runs))
    sizes = list(dict.fromkeys((run["workers"], run["decode_workers"]) for run in runs))
    size_indices = [sizes.index((run["workers"], run["decode_workers"])) for run in runs]
    policy_indices = [policies.index(run["policy"]) for run in runs]
    by_colour, by_dash = (
        (policy_indices, size_indices) if len(policies) > 1 else (size_indices, policy_indices)
    )
    colours = [f"C{index}" for index in by_colour]
    bars = {"hit_rate": "Hit rate (| one pooled cache)", "ttft_mean_s": "Mean TTFT (s)"}
    if "token_gap_mean_s" in runs[0]:
        bars["token_gap_mean_s"] = "Mean gap between tokens (s)"
        bars["attainment"] = "Share within both targets"
    else:
        bars["imbalance"] = "Busiest worker ÷ mean"
    figure = Figure(figsize=(13, 5.5 + 0.3 * len(runs)), layout="constrained")
    axes = figure.subplot_mosaic([list(bars), ["spread"] * len(bars)])
    for key, title in bars.items():
        axes[key].barh(range(len(runs)), [run[key] for run in runs], color=colours)
        # Print the values at the right edge, clear of the bars and the markers.
        for row, run in enumerate(runs):
            where = axes[key].get_yaxis_transform()
            axes[key].text(0.98, row, f"{run[key]:.3g}", ha="right", va="center", transform=where)
        axes[key].set_yticks(range(len(runs)), labels if key == "hit_rate" else [""] * len(runs))
        axes[key].set_title(title)
        axes[key].margins(x=0.3)
        axes[key].invert_yaxis()
    axes["hit_rate"].plot([run["pooled_hit_rate"] for run in runs], range(len(runs)), "k|", ms=18)
    shares = np.linspace(0, 1, 501)
    for result, label, colour, dash in zip(results, labels, colours, by_dash, strict=True):
        ttfts_s = np.maximum(np.quantile(result.ttfts_s, shares), 1e-3)
        axes["spread"].plot(
            ttfts_s, shares, _DASHES[dash % len(_DASHES)], label=label, color=colour
        )
    axes["spread"].set(xscale="log", xlabel="TTFT (s)", ylabel="Share of requests within it")
    axes["spread"].grid(alpha=0.3)
    axes["spread"].legend(ncols=1 + len(runs) // 9, fontsize="small")
    figure.savefig(image := io.BytesIO(), format=kind)
    return image.getvalue()


def _label(policy: str, prefill: int, decode: int) -> str:
    return f"{policy}, {prefill}:{decode}" if decode else f"{policy}, {prefill} workers"
