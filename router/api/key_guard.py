"""Authenticates HTTP requests: decides which API keys each route accepts, and checks them."""

from starlette.applications import Starlette
from starlette.routing import Match
from starlette.types import Receive, Scope, Send

from kvrelay.common.config.settings import RouterSettings
from kvrelay.common.net.http import has_bearer_key
from kvrelay.router.api.errors import HttpError, error_response


def is_model_route(path: str) -> bool:
    """Whether `path` is for the model's users, as opposed to the cluster's operators."""
    return path.startswith("/v1/") or path in ("/tokenize", "/detokenize")


class KeyGuard:
    """ASGI middleware that checks API keys. With --api-key, any new route needs a key too."""

    def __init__(self, app: Starlette, settings: RouterSettings, metrics_key: str | None) -> None:
        self._app = app
        # Each maps a flag's name to its key, so that an error can name the accepted keys.
        self._api_key = {"--api-key": settings.api_key}
        self._admin_key = {"--admin-key": settings.admin_key}
        self._metrics_key = {"--metrics-key": metrics_key}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        # Anthropic's clients send their key in x-api-key, and some send both headers.
        offered = headers.get(b"authorization", b""), b"Bearer " + headers.get(b"x-api-key", b"")
        keys = {flag: key for flag, key in self._keys_for(scope).items() if key}
        if keys and not any(has_bearer_key(each, keys.values()) for each in offered):
            message = f"this route needs the router's {' or '.join(keys)}"
            refusal = HttpError(401, message, "invalid_api_key")
            await error_response(refusal, {"www-authenticate": "Bearer"})(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _keys_for(self, scope: Scope) -> dict[str, str | None]:
        """The keys that a request's route accepts, by flag. If none is set, it needs no key."""
        path, has_api_key = scope["path"], any(self._api_key.values())
        if path == "/metrics" and (has_api_key or any(self._metrics_key.values())):
            return self._metrics_key | self._api_key | self._admin_key
        if path in ("/health", "/ready") or not has_api_key:
            return {}  # The admin routes still check their callers, in admin.py.
        if is_model_route(path):
            return self._api_key
        # Whoever has a key may learn that a route does not exist.
        exists = any(route.matches(scope)[0] != Match.NONE for route in self._app.routes)
        if path == "/cluster" or not exists:
            return self._api_key | self._admin_key
        return self._admin_key if any(self._admin_key.values()) else self._api_key
