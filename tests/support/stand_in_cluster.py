"""A router in the tests' own process, in front of workers whose states and tokens a test sets."""

import contextlib
from dataclasses import dataclass
from unittest import mock

from benchmarks.stand_in_workers import StandInWorker, running_stand_ins
from kvrelay.common.config.settings import ModelSettings
from kvrelay.common.model.source import open_model
from kvrelay.common.security.secret_file import machine_secret
from kvrelay.router.router import Router
from kvrelay.storage.model_fingerprint import model_fingerprint
from tests.support.lone_router import running_router
from tests.support.programs import wait_for


@dataclass(frozen=True)
class StandInCluster:
    url: str
    send: object  # The function that `running_router` yields.
    router: Router
    workers: list[StandInWorker]


@contextlib.contextmanager
def stand_in_cluster(model, roles, *flags, admin_key=None):
    fingerprint = model_fingerprint(open_model(ModelSettings(str(model.folder))).config)
    flags += ("--drain-timeout", 1, "--hang-timeout", 60)
    flags += ("--admin-key", admin_key) if admin_key else ()
    headers = {"authorization": f"Bearer {admin_key}"} if admin_key else {}
    routers = []

    def make_router(*arguments):
        routers.append(Router(*arguments))
        return routers[0]

    with (
        running_stand_ins(roles, fingerprint) as workers,
        mock.patch("tests.support.lone_router.Router", make_router),
        running_router(model, *flags, "--cluster-secret", machine_secret()) as send,
    ):
        for role, worker in zip(roles, workers, strict=True):
            added = send("POST /workers", {"role": role, "address": worker.address}, **headers)
            assert added.is_success, added.text
        wait_for(lambda: all(w.is_up for w in routers[0].registry.workers), "the workers")
        yield StandInCluster(str(send("GET /").url).removesuffix("/"), send, routers[0], workers)
