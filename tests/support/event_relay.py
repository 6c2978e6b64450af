"""Stands between a server's KV events and a router, and reads those events independently."""

import threading

import msgspec
import zmq


class LossyRelay:
    """Passes a publisher's batches on to `port`, except while `drops` is set."""

    def __init__(self, source_port):
        self.drops, self.num_dropped = False, 0
        self._context = zmq.Context()
        self._source, self._sink = self._context.socket(zmq.SUB), self._context.socket(zmq.PUB)
        self._source.subscribe(b"")
        self._source.connect(f"tcp://127.0.0.1:{source_port}")
        self.port = self._sink.bind_to_random_port("tcp://127.0.0.1")
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._relay)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join()
        self._context.destroy(0)

    def _relay(self):
        while not self._stop.is_set():
            if self._source.poll(20):
                frames = self._source.recv_multipart()
                self.num_dropped += self.drops
                if not self.drops:
                    self._sink.send_multipart(frames)


def cached_prefixes(replay_port, prompts):
    """How many tokens of each prompt the server holds, by its whole stream of events."""
    children, held = {}, set()
    for event in _all_events(replay_port):
        if event["type"] == "BlockStored":
            parent, size = event["parent_block_hash"], event["block_size"]
            for n, name in enumerate(event["block_hashes"]):
                children[parent, tuple(event["token_ids"][n * size : (n + 1) * size])] = name
                parent = name
            held.update(event["block_hashes"])
        else:
            held.difference_update(event.get("block_hashes", list(held)))

    def length(prompt):
        at, block = 0, None
        while (block := children.get((block, tuple(prompt[at : at + size])))) in held:
            at += size
        return at

    return list(map(length, prompts))


def _all_events(replay_port):
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.setsockopt(zmq.RCVTIMEO, 30_000)
        socket.setsockopt(zmq.RCVHWM, 0)
        socket.connect(f"tcp://127.0.0.1:{replay_port}")
        socket.send_multipart([b"", bytes(8)])
        payloads = list(iter(lambda: socket.recv_multipart()[-1], b""))
    return [event for payload in payloads for event in msgspec.msgpack.decode(payload)[1]]
