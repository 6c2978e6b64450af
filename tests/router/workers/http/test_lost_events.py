"""The router's index of a server whose batches of KV events get lost on their way."""

import asyncio
import contextlib
from unittest import mock

import msgspec
import pytest
import zmq
import zmq.asyncio

from kvrelay.router.routing.load import WorkerLoad
from kvrelay.router.routing.prompt import SERVER_ID_FORMAT, HashedPrompt, PageHashing
from kvrelay.router.workers.cache_followers import server_events
from kvrelay.router.workers.http.url import ServerUrl

HASHING = PageHashing(16, SERVER_ID_FORMAT)


def batch(number):
    """The frames of a batch that stores one block, whose tokens all equal `number`."""
    event = {"block_hashes": [number], "token_ids": [number] * 16, "block_size": 16}
    return [number.to_bytes(8), msgspec.msgpack.encode([0.0, [{"type": "BlockStored", **event}]])]


@contextlib.asynccontextmanager
async def followed_server(has_replay):
    """Yields the live socket, the numbers that a replay has, and a wait for the indexed blocks."""
    context, kept = zmq.asyncio.Context.instance(), []
    with context.socket(zmq.XPUB) as live, context.socket(zmq.ROUTER) as replay:
        ports = [each.bind_to_random_port("tcp://127.0.0.1") for each in (live, replay)]
        url = f"http://127.0.0.1:1?kv_events=tcp://*:{ports[0]}"
        url += f"&replay=tcp://*:{ports[1]}" * has_replay
        load = WorkerLoad("decode-0", "decode", HASHING, capacity_tokens=1024)
        follower = server_events.ServerCacheFollower(load, ServerUrl.parse(url), "vllm")

        async def answer_replays():
            while True:
                caller, _, start = await replay.recv_multipart()
                batches = [batch(n) for n in kept if n >= int.from_bytes(start)]
                for frames in [*batches, [b"\xff" * 8, b""]]:
                    await replay.send_multipart([caller, b"", *frames])

        def is_indexed(number):
            return load.missing_tokens(HashedPrompt.of([number] * 17, None)) < 16

        async def wait_until_indexed(numbers):
            while list(filter(is_indexed, range(8))) != numbers:
                await asyncio.sleep(0.01)

        answering = asyncio.create_task(answer_replays())
        try:
            async with asyncio.timeout(30):
                await live.recv()  # The follower's subscription.
                yield live, kept, wait_until_indexed
        finally:
            answering.cancel()
            follower.close()


@pytest.mark.parametrize(
    ("has_replay", "replayed", "indexed"),
    [
        (True, [0, 1, 2, 3], [0, 1, 2, 3]),
        # A lost batch may have evicted any block, so the blocks before it are forgotten.
        (True, [2, 3], [2, 3]),
        (True, [], [3]),
        (False, [], [3]),
    ],
)
def test_a_gap_is_replayed_or_else_empties_the_index(has_replay, replayed, indexed):
    async def scenario():
        async with followed_server(has_replay) as (live, kept, wait_until_indexed):
            await live.send_multipart([b"", *batch(0)])
            await wait_until_indexed([0])
            kept += replayed
            await live.send_multipart([b"", *batch(3)])
            await wait_until_indexed(indexed)

    asyncio.run(scenario())


def test_the_loss_of_the_newest_batches_is_found_without_a_gap():
    async def scenario():
        async with followed_server(has_replay=True) as (live, kept, wait_until_indexed):
            await live.send_multipart([b"", *batch(0)])
            await wait_until_indexed([0])
            kept += [0, 1, 2]
            await wait_until_indexed([0, 1, 2])

    with mock.patch.object(server_events, "_CHECK_INTERVAL_S", 0.05):
        asyncio.run(scenario())


def test_unreadable_batches_empty_the_index_with_one_warning(caplog):
    async def scenario():
        async with followed_server(has_replay=True) as (live, _, wait_until_indexed):
            await live.send_multipart([b"", *batch(0)])
            await wait_until_indexed([0])
            for number in (1, 2, 3):
                await live.send_multipart([b"", number.to_bytes(8), b"another format"])
            await live.send_multipart([b"", *batch(4)])
            await wait_until_indexed([4])

    asyncio.run(scenario())
    [warning] = caplog.messages
    assert "cannot read the KV events of decode-0" in warning
