"""Asks Ray's autoscaler for nodes."""

from functools import partial

from ray.autoscaler.sdk import request_resources

from kvrelay.cluster.ray_calls import call_ray_later

Bundles = list[dict[str, float]]  # Each bundle is resources that must all be on one node.


class NodeRequests:
    """Calls `request_resources` only on a change, since each call replaces any Ray job's last."""

    def __init__(self) -> None:
        self._bundles: Bundles = []

    def ask_for(self, bundles: Bundles) -> None:
        """Ask for enough nodes to hold `bundles`, which must include the running workers' bundles.

        An empty list withdraws the request.
        """
        if bundles != self._bundles:
            self._bundles = bundles
            call_ray_later(partial(request_resources, bundles=bundles))
