"""A worker loads only what its role needs, and a role holds nothing that the worker owns."""

import pytest

from kvrelay.common.config.settings import WorkerPlan, WorkerSettings
from kvrelay.worker.ranks.capabilities import choose_capabilities
from tests.support.pair import Client, Side, World, make_role
from tests.support.toy import PAGE, toy_output


@pytest.mark.parametrize(("role", "can_decode"), [("prefill", False), ("decode", True)])
def test_only_a_decode_worker_is_equipped_to_generate(role, can_decode):
    capabilities = choose_capabilities(WorkerPlan(role, None), on_gpu=False, on_loopback=True)
    assert (capabilities.can_decode, capabilities.transfer_side) == (can_decode, role)


def test_a_new_role_on_the_same_worker_keeps_its_prefix_cache_and_its_backends():
    with World("tcp") as world:
        prefill, decode = Side(world, "prefill"), Side(world, "decode")
        for length in (2 * PAGE + 1, 3 * PAGE + 1):
            client = Client(prefill, decode, range(length), 1)
            world.run_until_clean()
            assert client.tokens == toy_output(range(length), 1)
            decode.role = make_role(
                "decode", decode.engine, decode.transfer_manager, 0, lambda: world.now_s
            )
        assert decode.transfer_manager.received_tokens == {"tcp": 3 * PAGE}


@pytest.mark.parametrize("backend", ["shm", "nixl"])
@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_pool_can_be_mapped_again_if_either_role_needs_that(role, backend):
    plan = WorkerPlan(role, None, worker=WorkerSettings(transfer_backend=backend))
    assert choose_capabilities(plan, on_gpu=False, on_loopback=True).shared_pool
