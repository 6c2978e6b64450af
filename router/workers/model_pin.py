"""Keeps a request on one model, whichever decode workers serve it.

Decode workers may differ in engine, weights, dtypes or HiSparse settings, as during an upgrade. A
*pin* records these for one request, so that its *jobs* (one for each choice) never mix two models'
tokens.
"""

from kvrelay.common.worker_state import WorkerState
from kvrelay.router.workers.job import Job

# The settings that decide which tokens a decode worker makes. The keys are the names that error
# messages use for the settings.
ServedModel = dict[str, str]


def served_model(state: WorkerState) -> ServedModel:
    selection = "off"
    if hisparse := state.hisparse:
        selection = f"{hisparse.selector} with top k {hisparse.top_k}"
        if hisparse.selector == "quest":  # Quest selects whole pages, so their size matters.
            selection += f" and pages of {state.page_size}"
    return {
        "the engine": state.engine,
        "the quantization": state.quantization or "none",
        "the model": state.model_fingerprint,
        "weights revision": state.weights_revision,
        "--dtype": state.dtype,
        "the KV dtype": ", ".join(state.kv_dtypes),
        "HiSparse": selection,
    }


def describe_difference(
    name: str, model: ServedModel, other_name: str, other_model: ServedModel
) -> str | None:
    """A sentence on the first setting in which two served models differ. None if they are equal."""
    for setting, other_value in other_model.items():
        if other_value != model[setting]:
            return f"{name} uses {setting} {model[setting]} but {other_name} uses {other_value}"
    return None


class ModelPin:
    """The model that answers one request. The jobs of all the request's choices share one pin.

    The first job to be routed pins the model of its decode worker. Later jobs and retries go only
    to workers with that model. If every job loses its worker before any has made a token, the pin
    is cleared, and the next job to be routed sets it again.
    """

    def __init__(self) -> None:
        self._model: ServedModel = {}
        self._bound_jobs: set[str] = set()  # The `request_id` of each job that holds the pin.

    @property
    def model(self) -> ServedModel | None:
        return self._model if self._bound_jobs else None

    def bind(self, job: Job, decode: WorkerState) -> None:
        """Record that the job goes to the decode worker with this state."""
        self._model = served_model(decode)
        self._bound_jobs.add(job.request_id)

    def release_if_unstarted(self, job: Job) -> None:
        """Unbind a job that is about to be routed, unless it has already made a token."""
        if not job.output_ids:
            self._bound_jobs.discard(job.request_id)
