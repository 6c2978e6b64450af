"""Checks that a prefill and a decode worker can exchange KV, and picks their transfer backend.

The router and both workers call the same functions, and so reach the same answer.
"""

from collections.abc import Iterator

from kvrelay.cache.layout import KVCacheSpec
from kvrelay.common.errors import UnavailableError
from kvrelay.proto.handoff_pb2 import GroupSpec, KVSpec, Peer

# Covers both proto/handoff.proto and proto/worker.proto.
PROTOCOL_VERSION = 3


def describe_kv(
    model: str,
    weights_revision: str,
    quantization: str | None,
    dtype: str,
    groups: tuple[KVCacheSpec, ...],
    checksums: str,
) -> KVSpec:
    """The description of a worker's KV that a peer must match exactly.

    `groups` are the cache groups of the whole model, since two workers may shard them differently.
    """
    group_specs = [
        GroupSpec(
            name=group.name,
            dtype=group.dtype,
            order=group.order,
            num_layers=group.num_layers,
            num_kv_heads=group.num_kv_heads,
            head_dim=group.head_dim,
            window=group.window,
        )
        for group in groups
    ]
    return KVSpec(
        protocol_version=PROTOCOL_VERSION,
        model=model,
        weights_revision=weights_revision,
        quantization=quantization or "",
        dtype=dtype,
        page_size=groups[0].page_size,
        groups=group_specs,
        checksums=checksums,
    )


def check_specs(prefill: Peer, decode: Peer) -> None:
    """Raise `UnavailableError`, naming the setting, if the two workers' KV would differ."""
    if prefill.spec == decode.spec:
        return
    for (label, one), (_, other) in zip(
        _labelled_fields(prefill.spec), _labelled_fields(decode.spec), strict=False
    ):
        if one != other:
            raise UnavailableError(
                f"{prefill.id} uses {label} {one} but {decode.id} uses {other}. "
                "Start both with the same value."
            )


def choose_backend(prefill: Peer, decode: Peer) -> str:
    """Run `check_specs`, then name the first of prefill's backends that decode also offers."""
    check_specs(prefill, decode)
    reachable = {(offer.name, offer.scope) for offer in decode.offers}
    for offer in prefill.offers:
        if (offer.name, offer.scope) in reachable:
            return offer.name
    raise UnavailableError(
        f"{prefill.id} offers {_backend_names(prefill)} and {decode.id} offers "
        f"{_backend_names(decode)}, but none of these reaches from one to the other. "
        "Start both with --transfer-backend auto."
    )


def _labelled_fields(spec: KVSpec) -> Iterator[tuple[str, object]]:
    yield "protocol version", spec.protocol_version
    # The quantization comes first, since it also changes the two hashes after it.
    yield "the quantization (set by --quantization or the checkpoint)", spec.quantization or "none"
    yield "the model", spec.model
    yield "weights revision", spec.weights_revision
    yield "--dtype", spec.dtype
    yield "--page-size", spec.page_size
    yield "the cache groups", [group.name for group in spec.groups]
    for group in spec.groups:
        yield "the KV dtype (set by --kv-cache-dtype, --dtype and --device)", group.dtype
        yield "the KV layout", group.order
        yield "the KV shape", (group.num_layers, group.num_kv_heads, group.head_dim)
        yield "the window size", group.window
    yield "the checksums (set by --kv-checksums)", spec.checksums


def _backend_names(peer: Peer) -> str:
    return ", ".join(offer.name for offer in peer.offers)
