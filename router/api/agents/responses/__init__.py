"""OpenAI's Responses API. Start at `dialect.py`, which joins the request to the reply."""
