"""The first rank's end of the links, with the test in the followers' place."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvrelay.common.network import split_address
from kvrelay.common.settings import EngineSettings, ListenSettings, WorkerPlan
from kvrelay.engine.mesh import RANK_TIMEOUT_S
from kvrelay.worker.link import Health, Hello, Link
from kvrelay.worker.team import Team
from tests.support.programs import wait_for


@pytest.fixture
def team():
    team = Team(WorkerPlan("decode", None, EngineSettings(pp_size=2)))
    with ThreadPoolExecutor() as pool:
        team.gathering = pool.submit(team.gather)
        yield team
        team.lose(RuntimeError("the test is over"))
        team.close()


def call(team, token):
    link = Link(socket.create_connection(split_address(team.invitations[0].address), 30))
    link.send(Hello(token, 1, 4242))
    return link


def test_only_the_token_joins_and_then_the_port_closes(team):
    with pytest.raises(ConnectionError):
        call(team, "a guess").receive()
    follower = call(team, team.invitations[0].token)
    team.gathering.result(30)
    assert [rank.pid for rank in team.ranks] == [4242]
    with pytest.raises(ConnectionRefusedError):
        call(team, team.invitations[0].token)
    follower.close()
    assert "rank 1 has died" in str(team.lost.result(30))


def test_a_follower_that_stays_stuck_is_lost_though_it_still_reports(team):
    follower = call(team, team.invitations[0].token)
    team.gathering.result(30)
    follower.send(Health(overdue_s=5))
    wait_for(lambda: team.ranks[0].health.overdue_s == 5, "its report")
    assert not team.lost.done()
    follower.send(Health(overdue_s=RANK_TIMEOUT_S + 1))
    assert "rank 1 is stuck" in str(team.lost.result(30))


@pytest.mark.parametrize(("spans_nodes", "host"), [(False, "127.0.0.1"), (True, "127.0.0.2")])
def test_ranks_meet_on_the_workers_own_address_only_if_they_span_nodes(spans_nodes, host):
    settings = {"listen": ListenSettings("127.0.0.2"), "spans_nodes": spans_nodes}
    team = Team(WorkerPlan("decode", None, EngineSettings(pp_size=2), **settings))
    with team._listener:
        assert team.invitations[0].address.rpartition(":")[0] == host
