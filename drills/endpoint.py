"""A client for an OpenAI endpoint, ours or a peer's."""

import contextlib
import json
import ssl
from collections.abc import AsyncGenerator, Iterator
from typing import Any

import httpx

from kvrelay.common.errors import ConfigError, KvrelayError, UnavailableError

DEFAULT_URL = "http://127.0.0.1:8000"
_CONNECT_TIMEOUT_S = 5
_JSON = {"content-type": "application/json"}


class EndpointClient:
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
            trust_env=host not in ("127.0.0.1", "localhost", "::1"),  # A proxy cannot reach those.
        )

    async def aclose(self) -> None:
        await self._client.aclose()

    async def get(self, path: str) -> Any:
        return await self.call("GET", path)

    async def call(self, method: str, path: str, body: dict[str, Any] | None = None) -> Any:
        data = None if body is None else json.dumps(body)
        with self._explaining():
            response = await self._client.request(
                method, path, content=data, headers=self._headers(path)
            )
            await _check(response)
            return response.json()

    async def model_name(self) -> str:
        models = await self.get("/v1/models")
        with self._explaining():
            return str(models["data"][0]["id"])

    async def stream(
        self, path: str, body: dict[str, Any], headers: dict[str, str] | None = None
    ) -> AsyncGenerator[dict[str, Any]]:
        """The chunks of a streamed reply."""
        data, sent = json.dumps({**body, "stream": True}), self._headers(path)
        sent.update(headers)
        with self._explaining():
            async with self._client.stream("POST", path, content=data, headers=sent) as response:
                await _check(response)
                async for line in response.aiter_lines():
                    if not line.startswith("data:"):
                        continue
                    if (data := line.removeprefix("data:").strip()) == "[DONE]":
                        return
                    chunk = json.loads(data)
                    if "error" in chunk:
                        raise KvrelayError(chunk["error"]["message"])
                    yield chunk
                raise UnavailableError(f"{self.url} ended the stream before it was done")

    def _headers(self, path: str) -> httpx.Headers:
        key = self._api_key if path.startswith("/v1/") else self._admin_key or self._api_key
        headers = httpx.Headers(_JSON, encoding="utf-8")
        if key:
            if not key.isprintable() or key != key.strip():  # httpx's own error would show it.
                raise ConfigError("a key must be printable, with no blank at its ends")
            headers["authorization"] = f"Bearer {key}"
        return headers

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except httpx.HTTPError as error:
            raise UnavailableError(
                f"no answer from {self.url} ({str(error) or type(error).__name__}). "
                "Is a cluster running there? Name another with --url."
            ) from error
        except (LookupError, TypeError, ValueError) as error:
            raise KvrelayError(f"{self.url} does not answer like an OpenAI API") from error


async def _check(response: httpx.Response) -> None:
    if not response.is_success:
        await response.aread()
        cause = response.text[:200]
        with contextlib.suppress(LookupError, TypeError, ValueError):
            cause = response.json()["error"]["message"]
        raise KvrelayError(f"{response.url} answered {response.status_code}: {cause}")
