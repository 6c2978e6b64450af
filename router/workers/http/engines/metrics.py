"""Reads a few metrics from a server's `GET /metrics`."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from kvrelay.router.workers.http.client import BadReplyError, ServerClient


class Metrics:
    """The samples of one scrape, by name. A server has a sample for each data-parallel rank."""

    def __init__(self, samples: Iterable[Sample] = ()) -> None:
        self._samples: defaultdict[str, list[Sample]] = defaultdict(list)
        for sample in samples:
            if math.isfinite(sample.value) and sample.value >= 0:
                self._samples[sample.name].append(sample)

    def total(self, name: str) -> float:
        return sum(sample.value for sample in self._samples[name])

    def mean(self, name: str) -> float:
        return self.total(name) / max(len(self._samples[name]), 1)

    def labels(self, name: str) -> list[dict[str, str]]:
        return [sample.labels for sample in self._samples[name]]


async def scrape(client: ServerClient, names: Iterable[str]) -> Metrics:
    """Fetch the named metrics. Only their lines are parsed: vLLM's page has hundreds of others."""
    page = (await client.call("/metrics")).decode(errors="replace")
    lines = re.findall(rf"\n((?:{'|'.join(map(re.escape, names))})[{{ ].*)", f"\n{page}")
    try:
        families = text_string_to_metric_families("\n".join(lines))
        return Metrics(sample for family in families for sample in family.samples)
    except ValueError as error:
        raise BadReplyError(f"{client.worker_id} sent malformed metrics: {error}") from None
