"""From the recorder to the bytes on the sockets, against SGLang's own."""

import contextlib
from itertools import pairwise

import msgspec
import pytest
import zmq

from kvrelay.cache.allocator import PageAllocator
from kvrelay.cache.event_codec import decode_batch, encode_batch, in_format
from kvrelay.cache.event_log import KVEventLog
from kvrelay.cache.event_publisher import KVEventPublisher
from kvrelay.cache.events import (
    AllBlocksCleared,
    BlockRemoved,
    BlockStored,
    KVCacheEventRecorder,
    Medium,
)
from kvrelay.cache.radix import RadixCache
from kvrelay.common.config.kv_events import KVEventsConfig
from kvrelay.common.config.settings import AccessSettings
from kvrelay.common.errors import ConfigError
from kvrelay.common.faults import FaultPoints
from tests.support.nodes import node
from tests.support.sglang_events import PAYLOADS

TIME_S = 1700000000.5
TOP = node(range(1, 9))
LEAF = node(range(9, 13), TOP)
SALTED = node(range(1, 9), salt="tenant-a")
SCENARIOS = {
    "coalesced_store": [("store", TOP), ("store", LEAF)],
    "parent_link_and_short_page": [("store", node(range(5, 11), node(range(1, 5))))],
    "tiers_and_removes": [
        ("store", LEAF, Medium.CPU_PINNED),
        ("remove", LEAF),
        ("remove", TOP),
        ("remove", LEAF, Medium.CPU_PINNED),
    ],
    "salted": [("store", SALTED)],
    "salted_dynamo_format": [("store", SALTED)],
    "bigram": [("store", node(pairwise(range(1, 10))))],
    "cleared": [("all_cleared",)],
}


def recorded(steps):
    recorder = KVCacheEventRecorder(True, 4)
    for kind, *arguments in steps:
        getattr(recorder, f"record_{kind}")(*arguments)
    return recorder.take()


@pytest.mark.parametrize("name", PAYLOADS)
def test_a_batch_has_sglangs_bytes(name):
    events = in_format(recorded(SCENARIOS[name]), "dynamo" if "dynamo" in name else "default")
    rank = int(name == "tiers_and_removes")
    assert encode_batch(TIME_S, events, rank) == PAYLOADS[name]
    assert encode_batch(TIME_S, decode_batch(PAYLOADS[name]), rank) == PAYLOADS[name]


@pytest.mark.parametrize("medium", Medium)
def test_each_medium_survives_the_wire(medium):
    events = recorded([("store", TOP, medium), ("remove", TOP, medium)])
    assert [event.medium for event in decode_batch(encode_batch(0, events))] == [medium] * 2


def test_the_dynamo_format_renames_parents_and_removes_as_it_does_stores():
    child = node(range(9, 13), SALTED, salt="tenant-a")
    steps = [
        ("store", SALTED),
        ("store", TOP),
        ("store", child),
        ("remove", TOP),
        ("remove", SALTED),
    ]
    salted, plain, below, removed = in_format(recorded(steps), "dynamo")
    assert salted.block_hashes == [8062630728818998546, 3750075681264119977]
    assert below.parent_block_hash == salted.block_hashes[-1]
    assert removed.block_hashes == plain.block_hashes + salted.block_hashes


def test_known_events_are_read_and_foreign_ones_left_out():
    events = [
        {
            "type": "BlockStored",
            "block_hashes": [1],
            "parent_block_hash": None,
            "token_ids": [5],
            "block_size": 1,
        },
        {"type": "BlockRemoved", "block_hashes": [1], "medium": "DISK"},
        {"type": "AllBlocksCleared"},
        {"type": "BlockRemoved", "block_hashes": [2], "ownership": "theirs"},
        {"type": "BlockRemoved", "block_hashes": [2], "medium": "TAPE"},
        {"type": "BlockPinned"},
    ]
    assert decode_batch(msgspec.msgpack.encode([0.0, events])) == [
        BlockStored([1], None, [5], 1),
        BlockRemoved([1], Medium.DISK),
        AllBlocksCleared(),
    ]


@pytest.mark.parametrize(
    "value",
    [
        3,
        [],
        [0, [3]],
        [0, [["AllBlocksCleared"]]],
        [0, [{"type": "BlockRemoved", "block_hashes": [[]]}]],
    ],
)
def test_what_is_no_batch_raises_value_error(value):
    for payload in (msgspec.msgpack.encode(value), PAYLOADS["salted"][:-9]):
        with pytest.raises(ValueError, match="not a batch"):
            decode_batch(payload)


def test_the_log_keeps_only_the_newest_batches():
    log = KVEventLog(3)
    for _ in range(5):
        log.append([AllBlocksCleared()])
    numbers = [[sequence for sequence, _ in log.since(start)] for start in (0, 4, 5, 2**64 - 1)]
    assert numbers == [[2, 3, 4], [4], [], []]


def test_live_and_replayed_frames_are_sglangs(monkeypatch):
    monkeypatch.setattr("kvrelay.cache.event_log.time.time", lambda: TIME_S)
    cache = RadixCache(PageAllocator(8), 4, KVCacheEventRecorder(True, 4))
    access = AccessSettings("the cluster's own secret")
    publisher = KVEventPublisher(
        KVEventsConfig(topic="kv", open=True), "127.0.0.1", FaultPoints(), access
    )
    with zmq.Context() as context, contextlib.closing(publisher):
        context.setsockopt(zmq.RCVTIMEO, 30_000)
        with context.socket(zmq.SUB) as live, context.socket(zmq.DEALER) as replay:
            live.subscribe(b"kv")
            live.connect("tcp://{}:{}".format(*publisher.live_address))
            replay.connect("tcp://{}:{}".format(*publisher.replay_address))
            publisher.publish(cache)
            publisher.publish(cache)  # An empty batch takes no number.
            cache.grow(table := cache.acquire([], None), 3)
            cache.insert(table, range(1, 13))
            publisher.publish(cache)
            replay.send_multipart([b"nonsense"])
            replay.send_multipart([b"", bytes(8)])
            assert [replay.recv_multipart() for _ in range(3)] == [
                [b"", b"kv", bytes(8), PAYLOADS["cleared"]],
                [b"", b"kv", bytes(7) + b"\1", PAYLOADS["coalesced_store"]],
                [b"", b"", b"\xff" * 8, b""],
            ]
            while True:  # A subscription takes a moment, and misses what comes before.
                cache.recorder.record_all_cleared()
                publisher.publish(cache)
                if live.poll(50) and (frames := live.recv_multipart())[2] == PAYLOADS["cleared"]:
                    break
            assert (frames[0], len(frames[1]), len(frames)) == (b"kv", 8, 3)
        with pytest.raises(ConfigError, match="already in use"):
            KVEventPublisher(
                KVEventsConfig(replay_endpoint=publisher.replay_address),
                "127.0.0.1",
                FaultPoints(),
                access,
            )


def test_sglangs_config_is_read():
    text = '{"publisher": "zmq", "endpoint": "tcp://*:5557", "topic": "kv", "max_queue_size": 9}'
    config = KVEventsConfig.parse(text)
    assert config == KVEventsConfig(endpoint=("0.0.0.0", 5557), topic="kv")
    assert (KVEventsConfig.parse(str(config)), config.shifted(2).endpoint[1]) == (config, 5559)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("zmq", "not JSON"),
        ('{"endpont": 1}', "'endpont' is not one of the keys"),
        ('{"endpoint": "ipc://x"}', "tcp://HOST:PORT"),
        ('{"format": "vllm"}', "default or dynamo"),
        ('{"open": "false"}', "true or false"),
        ('{"hwm": true}', "whole number"),
        ('{"bind": false}', "routers connect to workers"),
    ],
)
def test_a_bad_config_is_named(text, message):
    with pytest.raises(ValueError, match=message):
        KVEventsConfig.parse(text)
