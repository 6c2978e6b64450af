"""Makes `ray job stop` wait until the cluster has drained.

A Ray job's supervisor sends SIGTERM, and SIGKILL 3 s later. The only setting for that delay is a
variable in the supervisor's own environment, which the supervisor reads when the job is stopped. So
this module sets the variable in the running supervisor.
"""

import json
import logging
import math
import os
from typing import Any

import ray
from ray.exceptions import RayError

logger = logging.getLogger(__name__)

_STOP_WAIT = "RAY_JOB_STOP_WAIT_TIME_S"
_SHUTDOWN_S = 30  # The time allowed after the drain, for killing the actors.
_CALL_TIMEOUT_S = 60


def extend_job_stop_wait(drain_timeout_s: float) -> None:
    """Give the job time to drain. Does nothing outside a Ray job, or if the delay is set."""
    job_config = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}"))
    job_id = job_config.get("metadata", {}).get("job_submission_id")
    if not job_id or _STOP_WAIT in os.environ:
        return
    # Only ray[default] has this module, and any Ray that runs jobs is a ray[default].
    from ray.dashboard.modules.job import common

    wait_s = str(math.ceil(drain_timeout_s) + _SHUTDOWN_S)
    name = common.JOB_ACTOR_NAME_TEMPLATE.format(job_id=job_id)
    try:
        supervisor: Any = ray.get_actor(name, common.SUPERVISOR_ACTOR_RAY_NAMESPACE)
        call = supervisor.__ray_call__.remote(lambda _: os.environ.update({_STOP_WAIT: wait_s}))
        ray.get(call, timeout=_CALL_TIMEOUT_S)
    except (RayError, ValueError) as error:
        logger.warning(
            "this Ray's job supervisor cannot be told to wait for the drain (%s). Set %s=%s in "
            "the job's environment.",
            error,
            _STOP_WAIT,
            wait_s,
        )
