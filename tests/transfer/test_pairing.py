import dataclasses

import pytest

from kvrelay.common.errors import UnavailableError
from kvrelay.proto.handoff_pb2 import BackendOffer, Peer
from kvrelay.transfer.pairing import choose_backend, describe_kv
from tests.support.toy import GROUP


def peer(
    name,
    host="here",
    offers=("shm", "tcp"),
    model="m",
    revision="r",
    quantization=None,
    dtype="float16",
    **group,
):
    spec = describe_kv(
        model, revision, quantization, dtype, (dataclasses.replace(GROUP, **group),), "xxh3"
    )
    scoped = [BackendOffer(name=offer, scope=host if offer == "shm" else "") for offer in offers]
    return Peer(id=name, spec=spec, offers=scoped)


def test_the_best_backend_that_reaches_is_chosen():
    assert choose_backend(peer("p"), peer("d")) == "shm"
    assert choose_backend(peer("p"), peer("d", host="there")) == "tcp"
    assert choose_backend(peer("p"), peer("d", offers=["tcp"])) == "tcp"
    with pytest.raises(UnavailableError, match="p offers shm and d offers shm, tcp"):
        choose_backend(peer("p", offers=["shm"]), peer("d", host="there"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"page_size": 32}, "p uses --page-size 4 but d uses 32. Start both with the same value."),
        ({"model": "other"}, "the model m"),
        ({"revision": "other"}, "weights revision r"),
        ({"dtype": "bfloat16"}, "--dtype float16"),
        (
            {"revision": "r+q8_0", "quantization": "q8_0"},
            r"p uses the quantization \(set by --quantization .*\) none but d uses q8_0",
        ),
        ({"head_dim": 4}, "KV shape"),
        ({"window": 512}, "p uses the window size 0 but d uses 512"),
    ],
)
def test_a_difference_is_named(change, message):
    with pytest.raises(UnavailableError, match=message):
        choose_backend(peer("p"), peer("d", **change))


def test_differences_that_no_flag_makes_are_named_too():
    other = peer("d")
    for change, message in [
        (lambda spec: setattr(spec, "checksums", "off"), "--kv-checksums"),
        (lambda spec: setattr(spec.groups[0], "order", "other"), "KV layout"),
        (lambda spec: setattr(spec.groups[0], "dtype", "bfloat16"), "KV dtype"),
        (lambda spec: spec.groups.add(name="window"), "the cache groups"),
        (lambda spec: setattr(spec, "protocol_version", 99), "protocol version"),
    ]:
        change(other.spec)
        with pytest.raises(UnavailableError, match=message):
            choose_backend(peer("p"), other)
