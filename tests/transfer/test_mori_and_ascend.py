"""What is particular to the two backends that run on stand-ins. test_contract.py has the rest."""

import gc
import sys
import weakref

import pytest

from kvrelay.common.errors import ConfigError
from kvrelay.transfer.backends import mori
from kvrelay.transfer.backends.registry import plan_backends
from kvrelay.transfer.safety.pending_fences import DRAIN_WAIT_S
from kvrelay.worker.core import quarantine_restart_reason
from tests.support.pair import TIMEOUT_S, Client, Side, World
from tests.support.stand_ins import STAND_INS, TransferStatus
from tests.support.toy import PAGE, toy_output


@pytest.fixture(params=STAND_INS)
def world(request):
    with World(request.param) as world:
        yield world


def test_a_request_decodes_from_kv_that_came_in_several_batches(world, monkeypatch):
    monkeypatch.setattr(mori, "_MAX_BATCH", 1)
    monkeypatch.setattr("kvrelay.transfer.plan._append_merged", list.append)
    prefill, decode = Side(world, "prefill"), Side(world, "decode")
    client = Client(prefill, decode, prompt := list(range(5 * PAGE)), 4)
    world.run_until_clean()
    assert client.tokens == toy_output(prompt, 4)
    assert decode.scheduler.totals.prefill_tokens == 0


@pytest.mark.parametrize("state", ["stalled", "broken"])
def test_pages_that_a_failed_write_can_still_reach_are_never_reused(world, state):
    prefill, decode = Side(world, "prefill"), Side(world, "decode", num_pages=8)
    world.network.state = state
    client = Client(prefill, decode, range(3 * PAGE), 1)
    world.run_until(lambda: client.ended and not len(prefill.role))
    assert {"mori": "MoRI", "ascend": "MemFabric"}[world.backend] in str(client.error)
    for _ in range(3):
        world.now_s += DRAIN_WAIT_S + TIMEOUT_S
        world.step()
    world.network.recover()
    assert any(any(page) for page in decode.memory.export(list(range(8)))), "no late write landed"
    assert decode.quarantined == 3
    assert quarantine_restart_reason(decode.scheduler, decode.transfer_manager.quarantine)


def test_the_senders_ack_frees_the_pages_of_an_aborted_room(world):
    prefill, decode = Side(world, "prefill"), Side(world, "decode")
    tasks = []
    world.in_background = tasks.append
    client = Client(prefill, decode, range(3 * PAGE), 1)
    world.run_until(lambda: tasks)
    decode.role.cancel(client.calls[decode])
    world.step()
    assert decode.quarantined == 3
    world.in_background = lambda task: task()
    for task in tasks:
        task()
    world.run_until_clean()


def test_mori_keeps_the_status_of_a_write_that_it_gave_up_on(monkeypatch):
    statuses = []

    def watched(*arguments, **options):
        statuses.append(weakref.ref(status := TransferStatus(*arguments, **options)))
        return status

    monkeypatch.setattr("tests.support.stand_ins.TransferStatus", watched)
    with World("mori") as world:
        prefill, decode = Side(world, "prefill"), Side(world, "decode")
        world.network.state = "stalled"
        client = Client(prefill, decode, range(PAGE), 1)
        world.run_until(lambda: client.ended and not len(prefill.role))
        gc.collect()
        assert [status() is not None for status in statuses] == [True]


def test_mori_reconnects_to_a_receiver_that_it_has_dropped(monkeypatch):
    monkeypatch.setattr(mori, "_MAX_PEERS", 1)
    with World("mori") as world:
        prefill, *decodes = Side(world, "prefill"), Side(world, "decode"), Side(world, "decode")
        for token, decode in enumerate(decodes * 2):
            client = Client(prefill, decode, [token] * 9, 2)
            world.run_until_clean()
            assert client.tokens == toy_output([token] * 9, 2)
            assert sum(len(engine._peers) for engine in world.network.engines.values()) == 1


@pytest.mark.parametrize("on_gpu", [False, True])
def test_auto_picks_neither_even_on_a_trusted_network(monkeypatch, on_gpu):
    monkeypatch.setattr("kvrelay.transfer.backends.registry.find_spec", lambda _: True)
    plan = plan_backends(
        "auto", on_gpu=on_gpu, on_loopback=False, has_rdma=True, trusted_network=True
    )
    assert plan.factories.keys() - {"shm"} == {"tcp", "nixl", "mooncake"}


def test_naming_one_warns_that_it_does_not_authenticate(world, caplog):
    Side(world, "decode")
    assert "does not authenticate" in caplog.text


def test_without_the_library_the_error_says_what_to_install(world):
    with pytest.MonkeyPatch.context() as patch:
        for module in ("mori", "mori.io", "memfabric_hybrid"):
            patch.setitem(sys.modules, module, None)
        with pytest.raises(ConfigError, match=r"pip install (amd-mori|memfabric-hybrid)"):
            Side(world, "prefill")


def test_without_an_rdma_card_the_error_says_so(world):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("kvrelay.transfer.backends.rdma.usable_rdma_devices", list)
        with pytest.raises(ConfigError, match=f"the {world.backend} backend needs an RDMA card"):
            Side(world, "decode")


def test_without_the_accelerator_the_error_says_so(world, tmp_path):
    world.network.has_npu = False
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mori, "ROCM_DEVICE_FILE", tmp_path / "kfd")
        with pytest.raises(ConfigError, match=r"needs an (AMD GPU|Ascend NPU)"):
            Side(world, "decode")
