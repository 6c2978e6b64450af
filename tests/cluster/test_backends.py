"""Choosing backends: `auto`, a plug-in, `fake`, and a library that is missing."""

import sys
from types import SimpleNamespace

import grpc
import pytest

from kvrelay.common.security.secret_file import machine_secret
from kvrelay.transfer.backends.registry import plan_backends
from tests.support.models import random_tokens
from tests.support.pair import need_backend
from tests.support.plug_ins import install_plug_ins
from tests.support.programs import Cluster, arm, flags, only_error, run, served, wait_for


@pytest.mark.parametrize(
    ("on_gpu", "on_loopback", "has_rdma", "expected"),
    [
        (False, True, True, "shm tcp"),
        (False, False, False, "shm tcp nixl mooncake"),
        (False, False, True, "shm nixl mooncake tcp"),
        (True, True, True, "nixl tcp"),
        (True, False, False, "nixl mooncake tcp"),
    ],
)
def test_on_a_trusted_network_auto_ranks_what_is_installed(
    monkeypatch, on_gpu, on_loopback, has_rdma, expected
):
    def plan(installed):
        monkeypatch.setattr("kvrelay.transfer.backends.registry.find_spec", lambda _: installed)
        return list(
            plan_backends(
                "auto",
                on_gpu=on_gpu,
                on_loopback=on_loopback,
                has_rdma=has_rdma,
                trusted_network=True,
            ).factories
        )

    assert plan(installed=True) == expected.split()
    assert plan(installed=False) == [name for name in expected.split() if name in ("shm", "tcp")]


@pytest.mark.slow
def test_auto_chooses_for_each_pair_and_faults_need_their_flag(tiny):
    need_backend("shm")
    with Cluster(tiny(), max_local_prefill_tokens=0) as cluster:
        prefills = [cluster.worker("prefill"), cluster.worker("prefill", transfer_backend="tcp")]
        api = cluster.route(prefills, [decode := cluster.worker("decode")]).wait_until_ready()
        for seed in range(2):
            api.generate(random_tokens(30, seed))
        assert api.total("decode-0", "received_tokens") == {"shm": 29, "tcp": 29}
        with pytest.raises(grpc.RpcError, match="without --enable-fault-injection"):
            arm(decode, "land", "corrupt")


@pytest.mark.slow
def test_without_checksums_auto_leaves_shm_out(tiny):
    with Cluster(tiny(), kv_checksums="off") as cluster:
        api, prompt = cluster.split(), random_tokens(30, 0)
        tiny().assert_greedy(prompt, api.generate(prompt), 8)
        assert api.total("decode-0", "received_tokens") == {"tcp": 29}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "message"),
    [
        ("mooncake", "pip install '.[mooncake]'"),
        ("nixl", "pip install '.[nixl]'"),
        ("mori", "pip install amd-mori"),
        ("ascend", "pip install memfabric-hybrid"),
        ("ucx", "ucx is not one of auto, shm, tcp, mooncake, nixl, mori, ascend, fake"),
        ("fake", "Start no prefill worker"),
    ],
)
def test_a_backend_that_cannot_start_says_what_to_do(tiny, backend, message):
    script = """
import sys
libraries = ["mooncake", "nixl_cu12", "nixl_cu13", "mori", "memfabric_hybrid"]
sys.modules.update(dict.fromkeys(libraries))
from kvrelay.prefill.main import main
main()
"""
    options = ["--device", "cpu", "--transfer-backend", backend]
    assert message in only_error(run("python", "-c", script, tiny().folder, *options))


@pytest.mark.slow
def test_fake_loads_decode_alone_and_says_that_its_output_means_nothing(tiny):
    with served(tiny().folder, "--transfer-backend", "fake", "--device", "cpu") as (server, api):
        response = api.post(random_tokens(300, 0))
        assert response.json()["usage"]["completion_tokens"] == 8
        [worker] = api.workers().values()
        assert (worker["totals"]["received_tokens"], worker["totals"]["prefill_tokens"]) == (
            {"fake": 299},
            0,
        )
        for text in (response.headers["x-kvrelay-warning"], worker["warning"], server.log):
            assert "MEANINGLESS" in text
        api.assert_clean()


@pytest.fixture
def plug_in(tmp_path):
    """The environment of a program for which the backend `files` is installed."""
    if sys.platform != "linux":
        pytest.skip("needs /proc: run the tests on Linux")
    return install_plug_ins(tmp_path)


def strand_pages_and_see_a_restart(model, api, prefill):
    def serve(length, seed):
        prompt = random_tokens(length, seed)
        model.assert_greedy(prompt, api.generate(prompt), 8)

    serve(100, "first")
    assert api.total("decode-0", "received_tokens") == {"files": 99}
    arm(prefill, "write", "fail")
    serve(16 * 16, "stranded")  # A quarter of the pool.
    assert api.workers()["decode-0"]["pages"]["quarantined"] == 16
    wait_for(lambda: api.workers()["decode-0"]["restarts"] == 1, "the restart")
    serve(1000, "pool-sized")
    assert api.total("decode-0", "received_tokens") == {"files": 999}
    api.assert_clean()


FLAGS = {"transfer_backend": "files", "max_total_tokens": 1024, "enable_fault_injection": True}


@pytest.mark.slow
def test_a_plug_in_without_a_fence_makes_a_binary_restart_for_its_pages(tiny, plug_in):
    with Cluster(tiny(), max_local_prefill_tokens=0, **FLAGS) as cluster:
        prefill, decode = (cluster.worker(role, env=plug_in) for role in ("prefill", "decode"))
        strand_pages_and_see_a_restart(
            tiny(), cluster.route([prefill], [decode]).wait_until_ready(), prefill
        )
        assert "draining, to restart" in decode.log


@pytest.mark.slow
def test_a_plug_in_without_a_fence_makes_an_actor_restart_for_its_pages(tiny, plug_in):
    env = plug_in | {"KVRELAY_CLUSTER_SECRET": machine_secret()}  # So that `arm` may call prefill.
    with served(tiny().folder, *flags(device="cpu", **FLAGS), env=env) as (server, api):
        address = server.wait_for_log(r"prefill-0 INFO listening on (\S+)\n")[1]
        strand_pages_and_see_a_restart(tiny(), api, SimpleNamespace(address=address))
