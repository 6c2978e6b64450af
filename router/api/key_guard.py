"""Which key opens which route. With an API key, a route that is not named here is closed."""

from starlette.types import ASGIApp, Receive, Scope, Send

from kvrelay.common.config.settings import RouterSettings
from kvrelay.common.net.http import has_bearer_key
from kvrelay.router.api.replies import HttpError, error_response


class KeyGuard:
    def __init__(self, app: ASGIApp, settings: RouterSettings, metrics_key: str | None) -> None:
        self._app = app
        self._api = {"--api-key": settings.api_key}
        self._admin = {"--admin-key": settings.admin_key}
        self._metrics = {"--metrics-key": metrics_key}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = dict(scope["headers"]).get(b"authorization", b"")
        keys = {flag: key for flag, key in self._keys(scope["path"]).items() if key}
        if keys and not has_bearer_key(given, keys.values()):
            message = f"this route needs the router's {' or '.join(keys)}"
            refusal = HttpError(401, message, "invalid_api_key")
            await error_response(refusal, {"www-authenticate": "Bearer"})(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _keys(self, path: str) -> dict[str, str | None]:
        has_api_key = any(self._api.values())
        if path == "/metrics" and (has_api_key or any(self._metrics.values())):
            return self._metrics | self._api | self._admin
        if path in ("/health", "/ready") or not has_api_key:
            return {}  # The admin routes also check for themselves.
        if path.startswith("/v1/"):
            return self._api
        if path == "/cluster":
            return self._api | self._admin
        return self._admin if any(self._admin.values()) else self._api
