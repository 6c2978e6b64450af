"""Serves the status page's files. The files hold no cluster data, so they need no key."""

import base64
import hashlib
import re
from importlib.resources import files
from pathlib import PurePath

from fastapi import APIRouter, HTTPException, Response

_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}


def status_page_routes() -> APIRouter:
    """Build the routes / and /static/NAME."""
    folder = files("kvrelay.router.status_page") / "static"
    contents = {
        file.name: file.read_bytes()
        for file in folder.iterdir()
        if PurePath(file.name).suffix in _MEDIA_TYPES
    }
    page = contents.pop("index.html")
    headers = {
        "content-security-policy": _content_security_policy(page),
        "x-content-type-options": "nosniff",
        "cache-control": "no-cache",  # After an upgrade, a browser must not mix old and new files.
    }
    routes = APIRouter()

    @routes.api_route("/", methods=["GET", "HEAD"])
    async def index() -> Response:
        return Response(page, headers=headers, media_type=_MEDIA_TYPES[".html"])

    @routes.api_route("/static/{name}", methods=["GET", "HEAD"])
    async def static_file(name: str) -> Response:
        if name not in contents:
            raise HTTPException(404)
        media_type = _MEDIA_TYPES[PurePath(name).suffix]
        return Response(contents[name], headers=headers, media_type=media_type)

    return routes


def _content_security_policy(page: bytes) -> str:
    """Allow only the router's files and the page's inline script, and forbid `innerHTML`."""
    [inline_script] = re.findall(rb"<script>(.*?)</script>", page)
    digest = base64.b64encode(hashlib.sha256(inline_script).digest()).decode()
    return (
        f"default-src 'none'; script-src 'self' 'sha256-{digest}'; style-src 'self'; "
        "img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
    )
