"""The costly requests of benchmarks/isolation.py: at and past each limit of docs/requests.md."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kvrelay.router.api.body_reader import LARGE_BODY_BYTES
from kvrelay.router.request.body import limits

CONTEXT = 131_072
TOKEN = 1000  # The id of an ordinary token. Any would do.
Json = dict[str, Any]


@dataclass(frozen=True)
class CostlyRequest:
    """One or more costly request bodies, and the status that the router should answer with."""

    name: str
    status: int
    bodies: list[bytes]  # All are sent at the same time.
    path: str


def with_schema(schema: Json) -> Json:
    described = {"name": "answer", "schema": schema, "strict": True}
    return {"response_format": {"type": "json_schema", "json_schema": described}}


def cases() -> Iterator[CostlyRequest]:
    yield from _prompts()
    yield from _json()
    yield from _choices()
    yield from _schemas()


def _case(name: str, status: int, *bodies: Json, copies: int = 1) -> CostlyRequest:
    is_chat = "messages" in bodies[0]
    usual = {"max_tokens": 4} | ({} if is_chat else {"prompt": "Hello"})
    encoded = [
        json.dumps(usual | body, ensure_ascii=False, separators=(",", ":")).encode()
        for body in bodies
    ]
    return CostlyRequest(name, status, encoded * copies, f"/v1/{'chat/' * is_chat}completions")


def _chat(content: str, count: int = 1, **fields: Any) -> Json:
    return {"messages": [{"role": "user", "content": content}] * count, **fields}


def _prompts() -> Iterator[CostlyRequest]:
    most, longest = limits.MAX_BODY_BYTES - 1000, CONTEXT * limits.MAX_PROMPT_BYTES_PER_TOKEN
    yield _case("body: past 16 MiB", 413, {"prompt": "x" * limits.MAX_BODY_BYTES})
    yield _case("body: 16 MiB of chat with an emoji", 400, _chat("😀" + "x" * most))
    yield _case("body: 20 of 16 MiB at once", 400, {"prompt": "x" * most}, copies=20)
    yield _case("prompt: 3 MiB of chat", 400, _chat("😀" + "x" * (2 * longest - 1000)))
    yield _case("prompt: 10 MB of words", 400, {"prompt": "high tide " * 10**6})
    yield _case("prompt: 1.5 MiB of digits", 400, {"prompt": "1" * longest})
    yield _case("prompt: 1.5 MiB of spaces", 200, {"prompt": " " * longest})
    yield _case("prompt: the whole context", 200, {"prompt": " tide" * (CONTEXT - 4)})
    digits = {"prompt": "1" * (LARGE_BODY_BYTES - 100), "max_tokens": 200}
    yield _case("prompt: 40 of 128 KiB at once", 400, digits, copies=40)


def _json() -> Iterator[CostlyRequest]:
    def calls(count: int, arguments: Json) -> Json:
        call = {
            "function": {"name": "f", "arguments": json.dumps(arguments, separators=(",", ":"))}
        }
        return {"messages": [{"role": "assistant", "tool_calls": [call] * count}]}

    yield _case("json: most values", 200, {"x": [0.5] * (limits.MAX_JSON_VALUES - 9)})
    yield _case("json: most objects", 200, {"x": [{}] * (limits.MAX_JSON_NODES - 9)})
    yield _case("json: 5 million objects", 400, {"x": [{}] * 5_000_000})
    yield _case("json: 43,000 messages", 400, _chat("x", 43_000))
    yield _case("json: 21,000 tool calls", 400, calls(21_000, {}))
    yield _case("json: 42 calls of 130,000 objects", 400, calls(42, {"a": [{}] * 130_000}))


def _choices() -> Iterator[CostlyRequest]:
    n = limits.MAX_N
    scored = {"n": n, "echo": True, "prompt": [TOKEN] * (limits.MAX_ECHO_SCORED_TOKENS // n)}
    most_top = limits.MAX_HELD_LOGPROBS // (limits.MAX_ECHO_SCORED_TOKENS + 4 * n) - 1
    echoed = {"n": n, "echo": True, "prompt": " tide" * (limits.MAX_ECHO_CHARS // n // 5)}
    yield _case("echo: 218 KiB, n=128", 400, scored | {"prompt": [TOKEN] * 44_000, "logprobs": 0})
    yield _case("echo: most text", 200, echoed)
    yield _case("echo: most logprobs", 200, scored | {"logprobs": most_top})
    copied = [TOKEN] * (limits.MAX_COPIED_TOKENS // n)
    yield _case("choices: most copied tokens", 200, {"n": n, "prompt": copied})
    yield _case("choices: 7 whole contexts, n=128", 400, {"n": n, "prompt": [copied * 2] * 7})
    every_list = {
        "prompt": ["Hello"] * (limits.MAX_CHOICES // n),
        "n": n,
        "stop": [f"{at:x<{limits.MAX_STOP_LENGTH}}" for at in range(limits.MAX_STOP_STRINGS)],
        "stop_token_ids": list(range(limits.MAX_STOP_TOKENS)),
        "logit_bias": dict.fromkeys(range(limits.MAX_COPIED_BIASES // limits.MAX_CHOICES), -1),
        "logprobs": limits.MAX_TOP_LOGPROBS,
    }
    yield _case("choices: 1,024, with most stops and biases", 200, every_list)


def _schemas() -> Iterator[CostlyRequest]:
    def pattern(regex: str, **fields: Any) -> Json:
        return with_schema({"type": "string", "pattern": regex}) | fields

    keys = [f"key{at}" for at in range(1600)]  # All required: llguidance allows few choices.
    wide: Json = {"type": "object", "properties": {key: {"type": "integer"} for key in keys}}
    wide["required"] = keys
    tools = [{"function": {"name": f"f{at}", "parameters": wide}} for at in range(16)]
    slow = (pattern(f"^{at}{'a?' * 30_000}$") for at in range(5))
    yield _case("schema: 5 that never compile", 400, *slow)
    yield _case("schema: 64 KiB, n=128", 200, with_schema(wide) | {"n": 128})
    yield _case("schema: 16 tools of 64 KiB", 400, _chat("x", tools=tools, tool_choice="required"))
    costly = pattern("^[a-z ]*[aeiou][a-z ]{41}$", n=32, max_tokens=8)
    yield _case("schema: costly masks, n=32", 200, costly)
    failing = pattern("^([A-Za-z]{1,20}[ ,.]?){200,400}$", n=128, max_tokens=400)
    yield _case("schema: fails in mid-output, n=128", 400, failing)
