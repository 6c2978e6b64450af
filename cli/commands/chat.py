"""Talk to the model of a running cluster."""

import argparse
import asyncio
import sys
from contextlib import aclosing
from typing import Any

from kvrelay.cli.options import add_url
from kvrelay.common.config.flags import flag_type
from kvrelay.common.config.settings import COUNT, number
from kvrelay.common.errors import KvrelayError
from kvrelay.common.terminal import printable
from kvrelay.drills.endpoint import EndpointClient


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("message", nargs="?", help="ask this and exit (default: a turn per line)")
    add_url(parser)
    parser.add_argument("--system", help="a system prompt")
    parser.add_argument("--temperature", type=flag_type(number(float, 0)), default=0.7)
    parser.add_argument("--max-tokens", type=flag_type(COUNT), default=512)


def run(args: argparse.Namespace) -> None:
    messages = [{"role": "system", "content": args.system}] if args.system else []
    options = {"temperature": args.temperature, "max_tokens": args.max_tokens}

    def ask(text: str) -> None:
        question = {"role": "user", "content": text}
        answer = asyncio.run(_answer(args, {**options, "messages": [*messages, question]}))
        messages.extend([question, {"role": "assistant", "content": answer}])

    if args.message is not None:
        return ask(args.message)
    model = asyncio.run(_model_name(args))
    if at_terminal := sys.stdin.isatty():
        print(f"Talking to {printable(model)}. Ctrl-C cuts an answer short; Ctrl-D leaves.")
    while True:
        try:
            line = input("> " if at_terminal else "").strip()
        except EOFError:
            return None
        try:
            if line:
                ask(line)
        except (KeyboardInterrupt, KvrelayError) as error:
            if not at_terminal:
                raise
            # Go on, and keep the conversation so far.
            print(printable(f"\n{error}"), file=sys.stderr)


async def _model_name(args: argparse.Namespace) -> str:
    async with aclosing(EndpointClient(args.url, timeout_s=15, api_key=args.api_key)) as endpoint:
        return await endpoint.model_name()


async def _answer(args: argparse.Namespace, body: dict[str, Any]) -> str:
    """Stream the model's answer to the terminal, and return its whole text."""
    answer = ""
    async with aclosing(EndpointClient(args.url, api_key=args.api_key)) as endpoint:
        async for chunk in endpoint.stream("/v1/chat/completions", body):
            for choice in chunk["choices"]:
                text = choice["delta"].get("content") or ""
                answer += text
                print(printable(text), end="", flush=True)
    print()
    return answer
