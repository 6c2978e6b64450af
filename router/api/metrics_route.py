"""`GET /metrics`, which shows a team no other team's usage."""

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST

from kvrelay.router.api.key_guard import team_of
from kvrelay.router.observability.telemetry import Telemetry
from kvrelay.router.teams.directory import TeamDirectory
from kvrelay.router.teams.team import DEFAULT_TEAM


def metrics_route(telemetry: Telemetry, teams: TeamDirectory) -> APIRouter:
    routes = APIRouter()

    @routes.api_route("/metrics", methods=["GET", "HEAD"])
    async def metrics(request: Request) -> Response:
        telemetry.note_teams(teams.teams, keys_file_is_broken=teams.file_is_broken)
        team = team_of(request)
        text = telemetry.render_metrics(only_team=None if team is DEFAULT_TEAM else team.name)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    return routes
