"""Turns workers' states into Prometheus metrics.

A worker exports its own metrics, and a router exports those of all its workers.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from statistics import mean

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from kvrelay.common.worker_state import HiSparseUsage, WorkerState

# Reads a metric from a state: one number, or a number for each value of an extra label.
MetricReader = Callable[[WorkerState], float | Mapping[str, int]]


def kv_usage(state: WorkerState) -> float:
    """The share of the fullest KV pool that cannot be evicted. Cached pages count as free.

    That share is the pages that requests hold, and the *quarantined* pages, which are kept out of
    use because a failed KV transfer could still write to them.
    """
    hisparse = state.hisparse or HiSparseUsage()
    hisparse_usage = hisparse.held_device_pages / max(hisparse.device_pages, 1)
    pools = [state.pages, *(p for name, p in state.other_pages.items() if "host" not in name)]
    return max(hisparse_usage, *((p.held + p.quarantined) / max(p.total, 1) for p in pools))


def _pages_by_state(state: WorkerState) -> dict[str, int]:
    return {name: getattr(state.pages, name) for name in ("free", "cached", "held", "quarantined")}


# Each row has a metric's name, its help text, its reader, and its extra label ("" for none).
_GAUGES: list[tuple[str, str, MetricReader, str]] = [
    ("running", "Requests that hold pages", lambda s: s.running, ""),
    ("waiting", "Requests that hold no pages yet", lambda s: s.waiting, ""),
    ("rooms", "Open handoffs", lambda s: s.rooms, ""),
    ("pages", "Pages of the KV pool", _pages_by_state, "state"),
    ("kv_usage_ratio", "Share of the KV pool that cannot be evicted", kv_usage, ""),
    ("oldest_quarantine_seconds", "Age of the oldest quarantine", lambda s: s.quarantine_s, ""),
    ("resident_bytes", "Memory of all ranks", lambda s: s.rss_bytes, ""),
]
_COUNTERS: list[tuple[str, str, MetricReader, str]] = [
    ("busy_seconds", "Time in steps that had work", lambda s: s.totals.busy_s, ""),
    ("prefill_tokens", "Prompt tokens computed", lambda s: s.totals.prefill_tokens, ""),
    ("hit_tokens", "Prompt tokens found cached", lambda s: s.totals.hit_tokens, "tier"),
    ("written_tokens", "Tokens copied to a lower tier", lambda s: s.totals.written_tokens, "tier"),
    ("storage_failures", "Failed calls and damaged pages", lambda s: s.totals.storage_failures, ""),
    ("received_tokens", "Tokens of KV received", lambda s: s.totals.received_tokens, "backend"),
    ("failed_transfers", "Handoffs that failed", lambda s: s.totals.failed_transfers, ""),
    ("checksum_mismatches", "Corrupt KV chunks", lambda s: s.totals.checksum_mismatches, ""),
    ("retractions", "Streams that lost their memory", lambda s: s.totals.retractions, ""),
    ("handed_back", "Requests that HiSparse sent back", lambda s: s.totals.handed_back, ""),
    ("draft_tokens", "Draft tokens verified", lambda s: s.totals.draft_tokens, ""),
    ("accepted_tokens", "Draft tokens accepted", lambda s: s.totals.accepted_tokens, ""),
    ("hisparse_hit_bytes", "Selected KV on device", lambda s: s.totals.hisparse_hit_bytes, ""),
    ("hisparse_swapped_bytes", "KV swapped in", lambda s: s.totals.hisparse_swapped_bytes, ""),
]


def worker_metrics(workers: Sequence[tuple[str, WorkerState]]) -> Iterator[Metric]:
    """The `kvrelay_worker_*` metrics, from each worker's address and state.

    The label is the address and not the worker's name, because all routers agree on the address.
    """
    for kind, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
        for name, text, read, extra_label in table:
            labels = ["role", "address", *filter(None, [extra_label])]
            family = kind(f"kvrelay_worker_{name}", text, labels=labels)
            for address, state in workers:
                value = read(state)
                for key, number in value.items() if isinstance(value, Mapping) else [("", value)]:
                    family.add_metric([state.role, address, key], number)
            yield family


def with_model_name(model: str, families: Iterable[Metric]) -> Iterator[Metric]:
    """Add the label `model_name`, as vLLM spells it, to every sample of kvrelay's own metrics."""
    for family in families:
        if family.name.startswith("kvrelay_"):
            family.samples = [
                sample._replace(labels={**sample.labels, "model_name": model})
                for sample in family.samples
            ]
        yield family


def gateway_metrics(
    model: str, states: Sequence[WorkerState], waiting: int, running: int
) -> Iterator[Metric]:
    """The load of a worker or a cluster under vLLM's metric names, which gateways read."""
    usage = mean(map(kv_usage, states)) if states else 1.0
    for name, text, value in (
        ("num_requests_waiting", "Requests that wait to start", waiting),
        ("num_requests_running", "Requests that have started", running),
        ("kv_cache_usage_perc", "Share of the KV pools in use, from 0 to 1", usage),
    ):
        family = GaugeMetricFamily(f"vllm:{name}", text, labels=["model_name"])
        family.add_metric([model], value)
        yield family
    info = GaugeMetricFamily(
        "vllm:cache_config_info", "The KV pools", labels=["block_size", "num_gpu_blocks"]
    )
    if states:
        num_pages = sum(state.pages.total for state in states)
        info.add_metric([str(states[0].page_size), str(num_pages)], 1)
    yield info
