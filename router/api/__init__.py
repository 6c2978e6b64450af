"""The router's HTTP side: routes, keys, and the formats of replies and errors.

Each group of routes is an `APIRouter`, which `Router` (router.py) passes to `build_app` (`app.py`).
Start at `completions.py`, which takes a request from its body to its response.
"""
