"""The status page at `GET /`: static files that show `GET /cluster/summary` in a browser.

`routes.py` serves the files. In `static/`, start at `index.html` and `main.js`.
"""
