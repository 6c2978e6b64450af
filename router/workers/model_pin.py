"""Keeps a request on one model, whichever decode workers serve it."""

from kvrelay.proto.worker_pb2 import Job, State
from kvrelay.router.workers.handle import WorkerHandle

# All that decides which tokens a decode worker makes: each setting's name for people, and value.
ServedModel = dict[str, str]


def served_model(state: State) -> ServedModel:
    spec, hisparse = state.peer.spec, state.hisparse
    selection = f"{hisparse.selector} with top k {hisparse.top_k}"
    if hisparse.selector == "quest":  # Quest selects whole pages.
        selection += f" and pages of {spec.page_size}"
    return {
        "the model": spec.model,
        "weights revision": spec.weights_revision,
        "--dtype": spec.dtype,
        "the KV dtype": ", ".join(group.dtype for group in spec.groups),
        "HiSparse": selection if state.HasField("hisparse") else "off",
    }


def difference(name: str, model: ServedModel, worker: WorkerHandle) -> str | None:
    """The first way in which the worker's model differs from `model`, which `name` uses."""
    for label, value in served_model(worker.state).items():
        if value != model[label]:
            return f"{name} uses {label} {model[label]} but {worker.id} uses {value}"
    return None


class ModelPin:
    """The model that answers one request. The jobs of all the request's choices share one pin.

    The first job to be routed pins the model of its decode worker. Later jobs and retries go only
    to workers with that model. If every job loses its worker before any has made a token, the pin
    is cleared, and the next job to be routed sets it again.
    """

    def __init__(self) -> None:
        self._model: ServedModel = {}
        self._bound_jobs: set[str] = set()

    @property
    def model(self) -> ServedModel | None:
        return self._model if self._bound_jobs else None

    def bind(self, job: Job, decode: WorkerHandle) -> None:
        self._model = served_model(decode.state)
        self._bound_jobs.add(job.request_id)

    def release_if_unstarted(self, job: Job) -> None:
        """Call this when the job is with no worker."""
        if not job.output_ids:
            self._bound_jobs.discard(job.request_id)
