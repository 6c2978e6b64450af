"""Workers that have no model and speak the real gRPC service, so that one process can run 64."""

import asyncio
import contextlib
import os
import secrets
import threading
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any

import grpc

from kvrelay.common.config.settings import LOOPBACK
from kvrelay.common.net.rpc import SERVER_OPTIONS, add_server_port
from kvrelay.common.security.secret_file import machine_secret
from kvrelay.proto import worker_pb2 as pb
from kvrelay.proto.handoff_pb2 import BackendOffer, KVSpec, Peer
from kvrelay.proto.worker_pb2_grpc import WorkerServicer, add_WorkerServicer_to_server
from kvrelay.transfer.pairing import PROTOCOL_VERSION


class StandInWorker(WorkerServicer):
    """Reports `state`, and answers every job with `reply`, without a handoff. Callers set both."""

    def __init__(self, role: str, model_fingerprint: str) -> None:
        spec = KVSpec(model=model_fingerprint, page_size=16, protocol_version=PROTOCOL_VERSION)
        self.state = pb.State(
            role=role,
            peer=Peer(
                incarnation=secrets.token_hex(8), spec=spec, offers=[BackendOffer(name="tcp")]
            ),
            pages=pb.PoolPages(total=4096, free=4096),
            pacing=pb.Pacing(ttft_target_s=2, itl_target_s=0.25, chunk_size=256),
        )
        self.reply: list[tuple[float, int]] = []  # A pause in seconds, and the token after it.
        self.address = ""
        self.num_polls = 0

    async def GetState(self, request: pb.StateRequest, context: Any) -> pb.State:
        self.num_polls += 1
        return self.state

    async def Run(self, request: pb.Job, context: Any) -> AsyncIterator[pb.Update]:
        yield pb.Update(accepted=pb.Accepted(output_limit=request.sampling_params.max_new_tokens))
        reply = self.reply
        for number, (pause_s, token_id) in enumerate(reply, 1):
            await asyncio.sleep(pause_s)
            finish_reason = "length" if number == len(reply) else ""
            yield pb.Update(tokens=pb.Tokens(token_ids=[token_id], finish_reason=finish_reason))


@contextlib.contextmanager
def running_stand_ins(
    roles: Sequence[str], model_fingerprint: str
) -> Iterator[list[StandInWorker]]:
    """Serve a worker for each of `roles` on a thread, each on its own port on loopback."""
    # The service's other calls answer UNIMPLEMENTED.
    workers = [StandInWorker(role, model_fingerprint) for role in roles]  # type: ignore[abstract]
    secret = os.environ.get("KVRELAY_CLUSTER_SECRET") or machine_secret()  # As a router does.

    async def start(worker: StandInWorker) -> grpc.aio.Server:
        server = grpc.aio.server(options=SERVER_OPTIONS)
        add_WorkerServicer_to_server(worker, server)
        worker.address = f"{LOOPBACK}:{add_server_port(server, f'{LOOPBACK}:0', secret)}"
        await server.start()
        return server

    with contextlib.ExitStack() as stack:
        loop = stack.enter_context(contextlib.closing(asyncio.new_event_loop()))
        (thread := threading.Thread(target=loop.run_forever, daemon=True)).start()
        stack.callback(thread.join)
        stack.callback(loop.call_soon_threadsafe, loop.stop)

        def stop(server: grpc.aio.Server) -> None:
            asyncio.run_coroutine_threadsafe(server.stop(None), loop).result()

        for worker in workers:
            stack.callback(stop, asyncio.run_coroutine_threadsafe(start(worker), loop).result())
        yield workers


def router_flags(workers: Sequence[StandInWorker]) -> list[str]:
    """The flags that give `kvrelay-router` these workers."""
    return [f"--{worker.state.role}={worker.address}" for worker in workers]
