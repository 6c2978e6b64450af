"""Authenticates HTTP requests: decides which API keys each route accepts, and checks them."""

from starlette.types import ASGIApp, Receive, Scope, Send

from kvrelay.common.config.settings import RouterSettings
from kvrelay.common.net.http import has_bearer_key
from kvrelay.router.api.errors import HttpError, error_response


class KeyGuard:
    """ASGI middleware that checks bearer keys. With --api-key, any new route needs a key too."""

    def __init__(self, app: ASGIApp, settings: RouterSettings, metrics_key: str | None) -> None:
        self._app = app
        # Each maps a flag's name to its key, so that an error can name the accepted keys.
        self._api_key = {"--api-key": settings.api_key}
        self._admin_key = {"--admin-key": settings.admin_key}
        self._metrics_key = {"--metrics-key": metrics_key}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        authorization = dict(scope["headers"]).get(b"authorization", b"")
        keys = {flag: key for flag, key in self._keys_for(scope["path"]).items() if key}
        if keys and not has_bearer_key(authorization, keys.values()):
            message = f"this route needs the router's {' or '.join(keys)}"
            refusal = HttpError(401, message, "invalid_api_key")
            await error_response(refusal, {"www-authenticate": "Bearer"})(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _keys_for(self, path: str) -> dict[str, str | None]:
        """The keys that `path` accepts, by flag. If none of them is set, the route needs no key."""
        has_api_key = any(self._api_key.values())
        if path == "/metrics" and (has_api_key or any(self._metrics_key.values())):
            return self._metrics_key | self._api_key | self._admin_key
        if path in ("/health", "/ready") or not has_api_key:
            return {}  # The admin routes still check their callers, in admin.py.
        if path.startswith("/v1/"):
            return self._api_key
        if path == "/cluster":
            return self._api_key | self._admin_key
        return self._admin_key if any(self._admin_key.values()) else self._api_key
