"""KV events hold prompts, so only `--kv-events-config` opens them to readers without the secret."""

import contextlib
import json

import pytest
import zmq

from kvrelay.cache.event_publisher import KVEventPublisher
from kvrelay.cli.commands import serve
from kvrelay.common.config.exposure import check_worker
from kvrelay.common.config.flags import FlagParser
from kvrelay.common.config.kv_events import KVEventsConfig
from kvrelay.common.config.settings import AccessSettings, WorkerPlan, WorkerSettings
from kvrelay.common.errors import ConfigError
from kvrelay.common.faults import FaultPoints
from tests.support.stranger import zmq_admits
from tests.support.tools import free_port

GIVEN = AccessSettings("the operator's own secret")
GENERATED = AccessSettings().with_secret(lambda: "a secret that we made up")


@pytest.mark.parametrize(
    ("keys", "access", "live", "replay"),
    [
        ({}, GENERATED, False, False),
        ({"topic": "kv", "hwm": 5}, GENERATED, False, False),
        ({"endpoint": ...}, GENERATED, True, False),
        ({"endpoint": ..., "replay_endpoint": ...}, GENERATED, True, True),
        ({"format": "dynamo"}, GENERATED, True, True),
        ({"endpoint": ..., "open": False}, GENERATED, False, False),
        ({"endpoint": ..., "replay_endpoint": ..., "format": "dynamo"}, GIVEN, False, False),
        ({"open": True}, GIVEN, True, True),
        ({"open": True, "endpoint": ...}, GIVEN, True, False),
        ({"open": True, "replay_endpoint": ...}, GIVEN, False, True),
        ({"open": True, "endpoint": ..., "replay_endpoint": ...}, GIVEN, True, True),
        ({"format": "dynamo", "endpoint": ...}, GENERATED, True, False),
    ],
)
def test_a_socket_is_open_only_where_the_config_asks(keys, access, live, replay):
    keys = {k: f"tcp://127.0.0.1:{free_port()}" if v is ... else v for k, v in keys.items()}
    publisher = KVEventPublisher(
        KVEventsConfig.parse(json.dumps(keys)), "127.0.0.1", FaultPoints(), access
    )
    with contextlib.closing(publisher):
        assert zmq_admits(zmq.SUB, publisher.live_address) == live
        assert zmq_admits(zmq.DEALER, publisher.replay_address) == replay


@pytest.mark.parametrize(("keys", "is_open"), [({}, False), ({"open": True}, True)])
def test_on_several_nodes_only_the_key_open_opens_events(tiny, monkeypatch, keys, is_open):
    def stop_before_ray(plan):
        events, given = plan.worker.kv_events_config, plan.access.secret_is_given
        raise ConfigError(
            f"{plan.listen.host} {any(events.unauthenticated_sockets(secret_is_given=given))}"
        )

    monkeypatch.setattr("kvrelay.cluster.plans.check_worker", stop_before_ray)
    monkeypatch.setattr("kvrelay.cluster.serve.stop_signals", list)
    events = json.dumps({"format": "dynamo", **keys})
    serve.add_arguments(parser := FlagParser())
    flags = ["--port=0", "--multi-node", f"--kv-events-config={events}"]
    with pytest.raises(ConfigError, match=rf"0\.0\.0\.0 {is_open}"):
        serve.run(parser.parse_args([str(tiny().folder), *flags]))


def test_opening_events_beyond_loopback_must_be_confirmed():
    def check(**keys):
        events = KVEventsConfig.parse(json.dumps({"replay_endpoint": "tcp://*:5558", **keys}))
        worker = WorkerSettings(kv_events_config=events)
        check_worker(WorkerPlan("decode", None, worker=worker, access=GENERATED))

    with pytest.raises(ConfigError, match=r'0\.0\.0\.0 can read prompts.*"open": true'):
        check()
    check(open=True)
    check(open=False)
