"""What `auto` may use on a network that is not trusted, and the truth about RDMA."""

import json
import logging
from unittest import mock

import pytest

from kvrelay.common.config.settings import LOOPBACK, WorkerSettings
from kvrelay.common.errors import ConfigError
from kvrelay.engine.memory.pool import HostPool
from kvrelay.transfer import BackendContext
from kvrelay.transfer.backends import mooncake, nixl
from kvrelay.transfer.backends.rdma import usable_rdma_devices
from kvrelay.transfer.backends.registry import plan_backends_for_machine
from tests.support.pair import need_backend
from tests.support.toy import GROUP


@pytest.fixture
def libraries_installed(monkeypatch):
    monkeypatch.setattr("kvrelay.transfer.backends.registry.find_spec", lambda _: True)
    monkeypatch.setattr(
        "kvrelay.transfer.backends.registry.usable_rdma_devices", lambda: ["mlx5_0"]
    )


@pytest.mark.parametrize("on_loopback", [False, True])
@pytest.mark.parametrize("on_gpu", [False, True])
def test_by_default_auto_starts_no_library_that_checks_no_caller(
    libraries_installed, caplog, on_gpu, on_loopback
):
    plan = plan_backends_for_machine(WorkerSettings(), on_gpu=on_gpu, on_loopback=on_loopback)
    assert list(plan.factories) == (["tcp"] if on_gpu else ["shm", "tcp"])
    loses_speed = on_gpu or not on_loopback
    assert ("GB/s" in caplog.text and "--trusted-network" in caplog.text) == loses_speed


def test_the_flag_or_a_backends_name_allows_the_libraries(libraries_installed, caplog):
    def offered(**flags):
        return list(
            plan_backends_for_machine(
                WorkerSettings(**flags), on_gpu=True, on_loopback=False
            ).factories
        )

    assert offered(trusted_network=True) == ["nixl", "mooncake", "tcp"]
    assert offered(transfer_backend="nixl") == ["nixl"]
    assert not caplog.text


@pytest.mark.parametrize("backend", ["auto", "mooncake", "nixl"])
def test_a_mistyped_rdma_device_is_an_error(libraries_installed, backend):
    def plan(devices):
        settings = WorkerSettings(
            transfer_backend=backend, disaggregation_ib_device=devices, trusted_network=True
        )
        return plan_backends_for_machine(settings, on_gpu=False, on_loopback=False)

    assert plan("mlx5_0:1").factories
    with pytest.raises(ConfigError, match=r"names mlx5_O, but .* only mlx5_0"):
        plan("mlx5_0,mlx5_O")


def test_a_device_without_a_device_file_is_not_usable(tmp_path):
    (tmp_path / "sys/class/infiniband/mlx5_0").mkdir(parents=True)
    assert usable_rdma_devices(tmp_path) == []
    (tmp_path / "dev/infiniband/uverbs0").mkdir(parents=True)
    assert usable_rdma_devices(tmp_path) == ["mlx5_0"]


def start_mooncake(**flags):
    need_backend("mooncake")
    settings, pool = WorkerSettings(**flags), HostPool(GROUP, 4)
    return mooncake.start(
        BackendContext("prefill", pool, LOOPBACK, LOOPBACK, settings, mock.Mock())
    )


def test_mooncake_refuses_a_named_device_that_it_cannot_open():
    with pytest.raises(ConfigError, match="names mlx5_absent"):
        start_mooncake(disaggregation_ib_device="mlx5_absent")


@pytest.mark.skipif(bool(usable_rdma_devices()), reason="needs a machine without RDMA")
def test_mooncake_offers_tcp_if_it_can_open_none_of_the_machines_devices(monkeypatch, caplog):
    monkeypatch.setattr(mooncake, "usable_rdma_devices", lambda: ["mlx5_0"])
    with caplog.at_level(logging.WARNING):
        backend = start_mooncake()
    backend.close()
    assert backend.offer.scope == "tcp"
    assert "will use TCP" in caplog.text


def test_mooncake_offers_rdma_if_it_finds_a_device_and_tcp_is_not_forced(monkeypatch):
    topology = json.dumps({"cpu:0": [["mlx5_0"], []], "cpu:1": [[], ["mlx5_0"]]})
    engine = mock.Mock(get_local_topology=lambda _: topology)
    assert mooncake._protocol(engine, "mlx5_0") == "rdma"
    monkeypatch.setenv("MC_FORCE_TCP", "1")
    assert mooncake._protocol(engine, "mlx5_0") == "tcp"


def test_nixl_warns_at_its_start_that_it_does_not_authenticate(monkeypatch, caplog):
    monkeypatch.setenv("UCX_TLS", "tcp")
    for name in ("NixlLibrary", "OneSidedBackend"):
        monkeypatch.setattr(nixl, name, mock.Mock())
    nixl.start(mock.Mock())
    assert "can read and write the KV pool" in caplog.text
