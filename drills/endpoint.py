"""An HTTP client for a kvrelay router, or for any other server of the OpenAI API."""

import contextlib
import json
import ssl
from collections.abc import AsyncGenerator, Iterator
from typing import Any

import httpx
from httpx_sse import EventSource

from kvrelay.common.errors import ConfigError, KvrelayError, UnavailableError

DEFAULT_URL = "http://127.0.0.1:8000"
_CONNECT_TIMEOUT_S = 5
_JSON_HEADERS = {"content-type": "application/json"}


class EndpointClient:
    """Calls one server's OpenAI and admin routes. Every failure becomes a `KvrelayError`."""

    def __init__(
        self,
        url: str,
        timeout_s: float = 600,
        admin_key: str | None = None,
        api_key: str | None = None,
    ) -> None:
        self._admin_key, self._api_key = admin_key, api_key
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        try:
            host = httpx.URL(self.url).host
        except httpx.InvalidURL as error:
            raise ConfigError(f"{url} is not a URL: {error}") from error
        self._client = httpx.AsyncClient(
            base_url=self.url,
            verify=ssl.create_default_context() if self.url.startswith("https") else False,
            timeout=httpx.Timeout(timeout_s, connect=_CONNECT_TIMEOUT_S),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            # Ignore proxy variables for loopback addresses, which a proxy cannot reach.
            trust_env=host not in ("127.0.0.1", "localhost", "::1"),
        )

    async def aclose(self) -> None:
        await self._client.aclose()

    async def get(self, path: str) -> Any:
        return await self.call("GET", path)

    async def call(self, method: str, path: str, body: dict[str, Any] | None = None) -> Any:
        """Send a request with a JSON body, and return the JSON of the reply."""
        data = None if body is None else json.dumps(body)
        with self._user_facing_errors():
            response = await self._client.request(
                method, path, content=data, headers=self._headers(path)
            )
            await _raise_for_status(response)
            return response.json()

    async def post(self, path: str, body: dict[str, Any]) -> httpx.Response:
        """Send a request with a JSON body, and return the reply whatever its status."""
        data, headers = json.dumps(body), self._headers(path)
        with self._user_facing_errors():
            return await self._client.post(path, content=data, headers=headers)

    async def model_name(self) -> str:
        """The name of the first model that the server lists."""
        models = await self.get("/v1/models")
        with self._user_facing_errors():
            return str(models["data"][0]["id"])

    async def stream(
        self, path: str, body: dict[str, Any], headers: dict[str, str] | None = None
    ) -> AsyncGenerator[dict[str, Any]]:
        """Post `body` as a streamed request, and yield the JSON chunks of the reply."""
        data, all_headers = json.dumps({**body, "stream": True}), self._headers(path)
        all_headers.update(headers)
        with self._user_facing_errors():
            async with self._client.stream(
                "POST", path, content=data, headers=all_headers
            ) as response:
                await _raise_for_status(response)
                # httpx-sse insists on this header, which some servers leave out.
                response.headers["content-type"] = "text/event-stream"
                async with contextlib.aclosing(EventSource(response).aiter_sse()) as events:
                    async for event in events:
                        if not (payload := event.data.strip()):
                            continue
                        if payload == "[DONE]":
                            return
                        chunk = json.loads(payload)
                        if "error" in chunk:
                            raise KvrelayError(chunk["error"]["message"])
                        yield chunk
                raise UnavailableError(f"{self.url} ended the stream before it was done")

    def _headers(self, path: str) -> httpx.Headers:
        """The headers for a route: the API key under /v1/, and elsewhere the admin key if any."""
        key = self._api_key if path.startswith("/v1/") else self._admin_key or self._api_key
        headers = httpx.Headers(_JSON_HEADERS, encoding="utf-8")
        if key:
            if not key.isprintable() or key != key.strip():  # httpx's error would show the key.
                raise ConfigError("a key must be printable, with no blank at its ends")
            headers["authorization"] = f"Bearer {key}"
        return headers

    @contextlib.contextmanager
    def _user_facing_errors(self) -> Iterator[None]:
        """Turn a network error or a malformed reply into a message for the user."""
        try:
            yield
        except httpx.HTTPError as error:
            raise UnavailableError(
                f"no answer from {self.url} ({str(error) or type(error).__name__}). "
                "Is a cluster running there? Name another with --url."
            ) from error
        except (LookupError, TypeError, ValueError) as error:
            raise KvrelayError(f"{self.url} does not answer like an OpenAI API") from error


async def _raise_for_status(response: httpx.Response) -> None:
    if not response.is_success:
        await response.aread()
        cause = response.text[:200]
        with contextlib.suppress(LookupError, TypeError, ValueError):
            cause = response.json()["error"]["message"]
        raise KvrelayError(f"{response.url} answered {response.status_code}: {cause}")
