"""Run a file of requests in OpenAI's batch format, in the background of a running cluster."""

import argparse
import asyncio
import sys
import time
from contextlib import aclosing, closing
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from kvrelay.cli.options import add_url
from kvrelay.cli.output_files import check_writable
from kvrelay.common.config.flags import add_flags, read_flags
from kvrelay.common.errors import ConfigError, KvrelayError
from kvrelay.common.program import on_stop_signals
from kvrelay.common.terminal import printable
from kvrelay.drills.batch.input_file import read_batch
from kvrelay.drills.batch.ledger import Ledger, open_ledger
from kvrelay.drills.batch.output_file import OutputFile
from kvrelay.drills.batch.sender import BatchSender, BatchSettings
from kvrelay.drills.endpoint import EndpointClient

_FIRST_CONTACT_TIMEOUT_S = 15
_REDRAW_EVERY_S = 0.5
_LOG_EVERY_S = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("input", type=Path, metavar="IN.jsonl", help="one request on each line")
    add(
        "-o",
        "--output",
        type=Path,
        required=True,
        metavar="OUT.jsonl",
        help="gets one result for each line; if it exists, only what it lacks is sent",
    )
    add_url(parser)
    add("--model", help="send this name in place of each request's model")
    add("--retry-failed", action="store_true", help="also send the requests that failed before")
    add(
        "--drop-stale",
        action="store_true",
        help="delete the results of requests that were since changed or removed",
    )
    add_flags(parser, BatchSettings)


def run(args: argparse.Namespace) -> None:
    check_writable(args.output)
    if args.input.exists() and args.output.exists() and args.input.samefile(args.output):
        raise ConfigError(f"{args.output} is the input. Name another file for the results.")
    with open_ledger(read_batch(args.input, args.model)) as ledger:
        if not ledger.num_requests:
            first = next(ledger.unanswered(), None)
            cause = f". Line {first.number}: {first.problem}" if first else ""
            raise ConfigError(f"{args.input} holds no request{cause}")
        with closing(OutputFile(args.output)) as output:
            output.resume(ledger, retry_failed=args.retry_failed, drop_stale=args.drop_stale)
            num_earlier = output.num_results
            try:
                if num_earlier < ledger.num_lines:
                    asyncio.run(_send_missing(args, ledger, output))
            except asyncio.CancelledError:
                raise KeyboardInterrupt from None
            finally:
                _print_summary(args.output, ledger.num_lines, num_earlier, output)
    if output.num_failed == ledger.num_lines:
        raise KvrelayError("every request failed")


async def _send_missing(args: argparse.Namespace, ledger: Ledger, output: OutputFile) -> None:
    settings = read_flags(args, BatchSettings)
    # A wrong address, key or certificate fails here and at once, instead of being retried.
    async with aclosing(
        EndpointClient(args.url, _FIRST_CONTACT_TIMEOUT_S, api_key=args.api_key)
    ) as endpoint:
        await endpoint.model_name()
    # The sender has its own deadline for a reply, which must end first.
    timeout_s = 2 * settings.request_timeout_s
    async with aclosing(EndpointClient(args.url, timeout_s, api_key=args.api_key)) as endpoint:
        sender = BatchSender(endpoint, settings)
        sending = asyncio.create_task(sender.send_all(ledger.unanswered(), output.append))
        with on_stop_signals(sending.cancel):
            await _show_progress(sending, sender, ledger.num_lines, output)
            await sending


async def _show_progress(
    sending: asyncio.Task[None], sender: BatchSender, num_lines: int, output: OutputFile
) -> None:
    """Until `sending` ends, draw a bar on a terminal, or else print a line now and then."""
    console, logged_s = Console(stderr=True), time.monotonic()
    note_column = TextColumn("{task.description}", markup=False)
    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), note_column
    with Progress(
        *columns,
        console=console,
        auto_refresh=False,
        transient=True,
        disable=not console.is_interactive,
    ) as bar:
        task = bar.add_task("", total=num_lines, completed=output.num_results)
        while not sending.done():
            note = f"{output.num_failed} failed"
            if sender.waiting_for:
                note += f"; retrying: {printable(' '.join(sender.waiting_for.split()))}"
            shown = note[: max(console.width - 40, 20)]
            bar.update(task, completed=output.num_results, description=shown, refresh=True)
            if bar.disable and time.monotonic() - logged_s >= _LOG_EVERY_S:
                logged_s = time.monotonic()
                print(f"{output.num_results}/{num_lines}, {note}", file=sys.stderr)
            await asyncio.wait([sending], timeout=_REDRAW_EVERY_S)


def _print_summary(path: Path, num_lines: int, num_earlier: int, output: OutputFile) -> None:
    earlier = f" ({num_earlier} from an earlier run)" if num_earlier else ""
    lines = [
        f"{path} has {output.num_results} of {num_lines} results{earlier}: "
        f"{output.num_results - output.num_failed} succeeded, {output.num_failed} failed."
    ]
    if output.num_failed:
        lines.append(f"The first failure: {output.first_error}")
    if output.num_results < num_lines:
        lines.append("Run the same command again to send the rest.")
    print(printable("\n".join(lines)), file=sys.stderr)
