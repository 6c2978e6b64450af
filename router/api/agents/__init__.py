"""The APIs that coding agents speak: OpenAI's Responses API and Anthropic's Messages API.

Each API is a translation to and from chat completions, done by a `Dialect` (`../completions.py`).
A request becomes the body of a chat request, so it shares that route's parser, limits, routing and
metrics. The reply is made from the same deltas, regrouped into blocks (`blocks.py`).

Start at `dialect.py` in either subfolder. The routes are in `../agent_routes.py`.
"""
