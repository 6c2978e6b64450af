"""Authenticates HTTP requests: decides which API keys each route accepts, and checks them."""

from fastapi import Request
from starlette.applications import Starlette
from starlette.routing import Match
from starlette.types import Receive, Scope, Send

from kvrelay.common.config.exposure import has_api_key
from kvrelay.common.config.settings import RouterPlan
from kvrelay.common.net.http import has_bearer_key
from kvrelay.router.api.errors import HttpError, error_response
from kvrelay.router.teams.directory import TeamDirectory
from kvrelay.router.teams.team import DEFAULT_TEAM, Team

_API, _ADMIN, _METRICS, _TEAMS = "--api-key", "--admin-key", "--metrics-key", "--api-keys-file"
_TEAM_IN_SCOPE = "kvrelay.team"


def is_model_route(path: str) -> bool:
    """Whether `path` is for the model's users, as opposed to the cluster's operators."""
    return path.startswith("/v1/") or path in ("/tokenize", "/detokenize")


def _is_public(path: str) -> bool:
    """Whether `path` is a probe or one of the status page's files, which hold no data."""
    return path in ("/health", "/ready", "/") or path.startswith("/static/")


def team_of(request: Request) -> Team:
    """The team whose key opened the request's route. Any key but a team's gives `DEFAULT_TEAM`."""
    team: Team = request.scope.get(_TEAM_IN_SCOPE, DEFAULT_TEAM)
    return team


class KeyGuard:
    """ASGI middleware that checks API keys. With an API key, any new route needs a key too."""

    def __init__(self, app: Starlette, plan: RouterPlan, teams: TeamDirectory) -> None:
        self._app = app
        self._teams = teams
        self._has_api_key = has_api_key(plan.router)
        self._keys_by_flag = {
            _API: plan.router.api_key,
            _ADMIN: plan.router.admin_key,
            _METRICS: plan.access.metrics_key,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        flags = self._flags_for(scope)
        if team := self._authenticate(scope, flags) if flags else DEFAULT_TEAM:
            scope[_TEAM_IN_SCOPE] = team
            await self._app(scope, receive, send)
        else:
            refusal = HttpError(401, self._describe_need(flags), "invalid_api_key")
            await error_response(refusal, {"www-authenticate": "Bearer"})(scope, receive, send)

    def _flags_for(self, scope: Scope) -> list[str]:
        """The flags whose keys open a request's route. With no flags, the route needs no key."""
        path = scope["path"]
        if path == "/metrics" and (self._has_api_key or self._keys_by_flag[_METRICS]):
            return [_METRICS, _API, _ADMIN, _TEAMS]
        if _is_public(path) or not self._has_api_key:
            return []  # The admin routes still check their callers, in admin.py.
        if is_model_route(path):
            return [_API, _TEAMS]
        # Whoever has a key may learn that a route does not exist.
        exists = any(route.matches(scope)[0] != Match.NONE for route in self._app.routes)
        if path in ("/cluster", "/cluster/summary") or not exists:
            return [_API, _ADMIN, _TEAMS]
        # A team's key never opens an admin route, since those can reveal other teams' requests.
        return [_API] if self._keys_by_flag[_API] and not self._keys_by_flag[_ADMIN] else [_ADMIN]

    def _authenticate(self, scope: Scope, flags: list[str]) -> Team | None:
        """The team of the request's key, or None if the request has no key of `flags`."""
        headers = dict(scope["headers"])
        keys = [self._keys_by_flag.get(flag) for flag in flags]
        # Anthropic's clients send their key in x-api-key, and some send both headers.
        offers = headers.get(b"authorization", b""), b"Bearer " + headers.get(b"x-api-key", b"")
        for offer in offers:
            if has_bearer_key(offer, keys):
                return DEFAULT_TEAM
            scheme, _, key = offer.partition(b" ")
            team = self._teams.team_with_key(key)
            if team and _TEAMS in flags and scheme.lower() == b"bearer":
                return team
        return None

    def _describe_need(self, flags: list[str]) -> str:
        given = [flag for flag in flags if self._keys_by_flag.get(flag)]
        needs = [f"the router's {' or '.join(given)}"] if given else []
        if _TEAMS in flags and self._teams.has_file:
            needs.insert(0, "a team's key")
        need = ", or ".join(needs) or f"an {_ADMIN}, and the router was started without one"
        return f"this route needs {need}"
