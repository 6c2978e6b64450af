"""The router's plain types and the protobuf messages carry the same facts."""

import asyncio
from dataclasses import asdict, fields
from unittest import mock

import pytest

from kvrelay.common import worker_state
from kvrelay.common.errors import UnavailableError
from kvrelay.proto import worker_pb2 as pb
from kvrelay.proto.handoff_pb2 import KVSpec, Peer
from kvrelay.router.workers import grpc_worker
from kvrelay.router.workers.base import FaultSpec, NoAnswerError, RequestHoldings
from kvrelay.router.workers.job import (
    Job,
    JobAccepted,
    JobHandoff,
    JobParams,
    PrefillFinished,
    PrefillProgress,
    TokenLogprob,
)
from tests.support.programs import ROOT


def test_only_one_file_of_the_router_imports_protobuf():
    files = (ROOT / "router").rglob("*.py")
    assert [path.name for path in files if "kvrelay.proto" in path.read_text()] == [
        "grpc_worker.py"
    ]


@pytest.mark.parametrize(
    ("plain", "message"),
    [
        (worker_state.WorkerTotals, pb.Totals),
        (worker_state.PoolUsage, pb.PoolPages),
        (worker_state.HiSparseUsage, pb.HiSparseState),
        (worker_state.KVEventEndpoints, pb.KVEventStream),
        (RequestHoldings, pb.Holdings),
        (FaultSpec, pb.FaultRequest),
    ],
)
def test_a_plain_type_has_the_fields_of_its_message(plain, message):
    assert {field.name for field in fields(plain)} == set(message.DESCRIPTOR.fields_by_name)


def sent_message(job, handoff=None):
    with (
        mock.patch.object(grpc_worker, "open_channel"),
        mock.patch.object(grpc_worker, "WorkerStub") as stub,
    ):
        worker = grpc_worker.GrpcWorker("decode-0", "unused", "router-0", None)
    worker.run(job, incarnation="first", role="decode", load_tokens=9, handoff=handoff)
    return stub.return_value.Run.call_args.args[0]


def test_every_field_of_a_job_reaches_the_worker():
    params = JobParams(1, 2, [3], 4.0, 5, 6.0, 7.0, 8, 9.0, 10.0, 11.0, {12: 13.0}, 14, "grammar")
    job = Job("id", (1, 2), params, 15, "salt", 16, 17, 18, [3], True)
    peer = Peer(id="prefill-0")
    for_servers = ("grammar_field", "plain_constraint", "ignores_eos", "has_client_seed")
    sent = {name: value for name, value in asdict(params).items() if name not in for_servers}
    assert sent_message(job, JobHandoff(19, peer.SerializeToString())) == pb.Job(
        request_id="id",
        incarnation="first",
        prompt_ids=[1, 2],
        output_ids=[3],
        cache_salt="salt",
        sampling_params=pb.JobSamplingParams(
            **sent, choice_index=15, earlier_output_limit=17, prompt_logprobs=18
        ),
        handoff=pb.Handoff(room=19, peer=peer),
        router="router-0",
        role="decode",
        load_tokens=9,
        group=16,
        accepted_before=True,
    )


@pytest.mark.parametrize("value", [None, 0])
def test_none_and_zero_stay_apart_on_the_wire(value):
    job = Job(params=JobParams(max_new_tokens=value, top_logprobs=value), prompt_logprobs=value)
    generation = sent_message(job).sampling_params
    for name in ("max_new_tokens", "top_logprobs", "prompt_logprobs"):
        assert generation.HasField(name) == (value == 0)


def read_all(*messages):
    async def read():
        stream = grpc_worker.GrpcJobStream("w", mock.AsyncMock(**{"read.side_effect": messages}))
        return [await stream.read() for _ in messages], stream.next_event

    return asyncio.run(read())


def test_a_prefill_workers_updates_become_plain_types():
    assert read_all(
        pb.Update(accepted=pb.Accepted()),
        pb.Update(progress=pb.Progress(tokens_to_go=0, queued_s=2, idle_s=1)),
        pb.Update(kv_sent=pb.KVSent(), next_event=7),
    ) == ([JobAccepted(), PrefillProgress(0, 2, 1), PrefillFinished()], 7)


def test_a_decode_workers_updates_become_plain_types():
    entry = pb.LogprobEntry(logprob=-1, top_ids=[4], top_logprobs=[-0.5])
    tokens = pb.Tokens(
        token_ids=[0], finish_reason="stop", logprobs=[entry], prompt_logprobs=[entry]
    )
    [accepted, token], _ = read_all(
        pb.Update(accepted=pb.Accepted(awaits_handoff=True, output_limit=8)),
        pb.Update(tokens=tokens),
    )
    assert accepted == JobAccepted(awaits_handoff=True, output_limit=8)
    assert (token.token_ids, token.finish_reason) == ([0], "stop")
    assert token.logprobs == list(token.prompt_logprobs) == [TokenLogprob(-1, [4], [-0.5])]


def test_an_update_of_no_known_kind_fails_the_attempt():
    with pytest.raises(UnavailableError, match="unknown kind"):
        read_all(pb.Update())


def test_a_worker_of_another_protocol_version_is_not_used():
    state = pb.State(peer=Peer(spec=KVSpec(protocol_version=2)))
    with (
        mock.patch.object(grpc_worker, "open_channel"),
        mock.patch.object(grpc_worker, "WorkerStub") as stub,
    ):
        stub.return_value.GetState = mock.AsyncMock(return_value=state)
        worker = grpc_worker.GrpcWorker("decode-0", "unused", "router-0", None)
    with pytest.raises(NoAnswerError, match=r"protocol version 2.*same release"):
        asyncio.run(worker.get_state(1))
