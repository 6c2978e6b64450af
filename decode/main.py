"""The entry point of `kvrelay-decode`, which runs one decode worker without Ray."""

from kvrelay.common.program import run_program
from kvrelay.decode.role import DecodeRole
from kvrelay.worker.program import run_worker


def main() -> None:
    run_program("kvrelay-decode", lambda: run_worker(DecodeRole))
