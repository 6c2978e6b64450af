"""What the router's and the workers' HTTP servers share."""

import contextlib
import hmac
from collections.abc import Iterable, Iterator

import uvicorn


class QuietServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn's own raises the signal again at the end, which would skip our clean-up."""
        yield


def bears_one_of(authorization: bytes, keys: Iterable[str | None]) -> bool:
    scheme, _, given = authorization.partition(b" ")
    matches = [hmac.compare_digest(given, key.encode()) for key in keys if key]
    return scheme.lower() == b"bearer" and any(matches)
