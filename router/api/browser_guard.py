"""Keeps web pages away from the router, unless `--allowed-origins` names them.

A page in the operator's browser connects from loopback, like a trusted local program. The page can
send a POST to any address, which the `Origin` header reveals. It can also point its own DNS name at
127.0.0.1 (DNS rebinding), which the `Host` header reveals.
"""

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from kvrelay.common.config.exposure import has_api_key
from kvrelay.common.config.settings import RouterPlan
from kvrelay.common.net.addresses import host_without_port, is_loopback
from kvrelay.common.net.hosts_and_origins import is_own_host
from kvrelay.router.api.errors import HttpError, error_response
from kvrelay.router.api.key_guard import is_model_route


class BrowserGuard:
    """ASGI middleware that checks `Host` and `Origin`, and answers CORS for allowed origins.

    It must wrap `KeyGuard`, because a CORS preflight request carries no key.
    """

    def __init__(self, app: ASGIApp, plan: RouterPlan) -> None:
        self._app = app
        self._has_api_key = has_api_key(plan.router)
        self._hosts = {host_without_port(plan.http.host), *plan.router.allowed_hosts}
        self._origins = plan.router.allowed_origins
        self._with_cors = CORSMiddleware(
            app, self._origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["*"]
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        await self._choose_app(scope, headers.get("host"), headers.get("origin"))(
            scope, receive, send
        )

    def _choose_app(self, scope: Scope, host: str | None, origin: str | None) -> ASGIApp:
        """Pick what answers the request: the app, the app with CORS, or a refusal."""
        # A page cannot know the API key, so with a key the router accepts any Host.
        host_is_ours = self._has_api_key or host is None or is_own_host(host, self._hosts)
        if not host_is_ours and is_loopback(scope["server"][0]):
            message = f"the Host {host!r} is not among the router's --allowed-hosts"
            return error_response(HttpError(403, message, "host_not_allowed"))
        if origin is None or (host_is_ours and origin in (f"http://{host}", f"https://{host}")):
            return self._app
        if origin not in self._origins and "*" not in self._origins:
            message = f"the Origin {origin!r} is not among the router's --allowed-origins"
        elif scope["path"].startswith("/static/"):
            # The status page, behind a proxy that replaces Host. Chromium sends Origin for the
            # page's own scripts.
            return self._app
        elif not is_model_route(scope["path"]):
            message = "--allowed-origins opens only /v1/…, /tokenize and /detokenize"
        else:
            return self._with_cors
        return error_response(HttpError(403, message, "origin_not_allowed"))
