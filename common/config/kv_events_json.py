"""Reads and checks the JSON that `--kv-events-config` takes. The keys are SGLang's."""

import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from kvrelay.common.net.addresses import split_address
from kvrelay.common.validation import validate_object

_Endpoint = Annotated[str | None, Field(pattern="^tcp://", description="tcp://HOST:PORT")]
_Size = Annotated[
    int | None, Field(ge=1, le=10**8, description=f"a whole number from 1 to {10**8}")
]
_HOST_ALIASES = {"*": "0.0.0.0", "localhost": "127.0.0.1"}


class _KVEventsJson(BaseModel, extra="forbid"):
    """The keys of the JSON. `KVEventsConfig` has the default of a key that is absent or null."""

    publisher: Literal["zmq", "null"] | None = Field(None, description="zmq or null")
    endpoint: _Endpoint = None
    replay_endpoint: _Endpoint = None
    topic: str | None = Field(None, description="a string")
    buffer_steps: _Size = None
    hwm: _Size = None
    format: Literal["default", "dynamo"] | None = Field(None, description="default or dynamo")
    open: bool | None = Field(None, description="true or false")


def read_kv_events_json(text: str) -> dict[str, Any]:
    """Return the fields of `KVEventsConfig` that `text` sets. Raise `ValueError` on a mistake."""
    try:
        given = json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON: {error}") from None
    if not isinstance(given, dict):
        raise ValueError("it must be a JSON object")
    # SGLang has a queue between its cache and its socket. kvrelay has none, so ignore its size.
    given.pop("max_queue_size", None)
    if given.pop("bind", True) is not True:
        raise ValueError("bind must be true: routers connect to workers")
    not_null = {key: value for key, value in given.items() if value is not None}
    fields = validate_object(_KVEventsJson, not_null).model_dump(exclude_none=True)
    for key in fields.keys() & {"endpoint", "replay_endpoint"}:
        host, port = split_address(fields[key].removeprefix("tcp://"))
        fields[key] = _HOST_ALIASES.get(host, host), port
    return fields
