"""One file for each engine whose server can be a worker. `base.py` has their contract."""

from collections.abc import Awaitable, Callable

from kvrelay.router.workers.http.client import ServerClient
from kvrelay.router.workers.http.engines.base import Engine, ModelCard
from kvrelay.router.workers.http.engines.llama_server import LlamaServer
from kvrelay.router.workers.http.engines.sglang import SglangServer
from kvrelay.router.workers.http.engines.vllm import VllmServer
from kvrelay.router.workers.http.expected_model import ExpectedModel

# How to connect to each engine, by the `owned_by` in the reply to its `GET /v1/models`.
ENGINES: dict[str, Callable[[ServerClient, ExpectedModel, ModelCard], Awaitable[Engine]]] = {
    "vllm": VllmServer.connect,
    "sglang": SglangServer.connect,
    "llamacpp": LlamaServer.connect,
}
