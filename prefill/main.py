"""The entry point of `kvrelay-prefill`, which runs one prefill worker without Ray."""

from kvrelay.common.program import run_program
from kvrelay.prefill.role import PrefillRole
from kvrelay.worker.program import run_worker


def main() -> None:
    run_program("kvrelay-prefill", lambda: run_worker(PrefillRole))
