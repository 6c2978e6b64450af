"""Rank 0's end of the links, with the test in the followers' place."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvrelay.common.config.settings import EngineSettings, ListenSettings, WorkerPlan
from kvrelay.common.net.addresses import split_address
from kvrelay.engine.parallel.communicator import RANK_TIMEOUT_S
from kvrelay.worker.ranks.group import RankGroup
from kvrelay.worker.ranks.link import JoinRequest, RankHealth, RankLink
from tests.support.programs import wait_for


@pytest.fixture
def rank_group():
    rank_group = RankGroup(WorkerPlan("decode", None, EngineSettings(pp_size=2)))
    with ThreadPoolExecutor() as pool:
        rank_group.joining = pool.submit(rank_group.wait_for_followers)
        yield rank_group
        rank_group.fail(RuntimeError("the test is over"))
        rank_group.close()


def call(rank_group, token):
    link = RankLink(socket.create_connection(split_address(rank_group.join_infos[0].address), 30))
    link.send(JoinRequest(token, 1, 4242))
    return link


def test_only_the_token_joins_and_then_the_port_closes(rank_group):
    with pytest.raises(ConnectionError):
        call(rank_group, "a guess").receive()
    follower = call(rank_group, rank_group.join_infos[0].token)
    rank_group.joining.result(30)
    assert [rank.pid for rank in rank_group.ranks] == [4242]
    with pytest.raises(ConnectionRefusedError):
        call(rank_group, rank_group.join_infos[0].token)
    follower.close()
    assert "rank 1 has died" in str(rank_group.failure.result(30))


def test_a_follower_that_stays_stuck_is_lost_though_it_still_reports(rank_group):
    follower = call(rank_group, rank_group.join_infos[0].token)
    rank_group.joining.result(30)
    follower.send(RankHealth(overdue_s=5))
    wait_for(lambda: rank_group.ranks[0].health.overdue_s == 5, "its report")
    assert not rank_group.failure.done()
    follower.send(RankHealth(overdue_s=RANK_TIMEOUT_S + 1))
    assert "rank 1 is stuck" in str(rank_group.failure.result(30))


@pytest.mark.parametrize(("spans_nodes", "host"), [(False, "127.0.0.1"), (True, "127.0.0.2")])
def test_ranks_meet_on_the_workers_own_address_only_if_they_span_nodes(spans_nodes, host):
    settings = {"listen": ListenSettings("127.0.0.2"), "spans_nodes": spans_nodes}
    rank_group = RankGroup(WorkerPlan("decode", None, EngineSettings(pp_size=2), **settings))
    with rank_group._listener:
        assert rank_group.join_infos[0].address.rpartition(":")[0] == host
