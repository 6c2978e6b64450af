"""The two files of deploy/ that are generated. To write them anew, with Helm on the PATH:

.venv/bin/python -m tests.deploy.generated_files
"""

import argparse
from unittest import mock

import yaml

from kvrelay.cli.commands import serve
from kvrelay.common.config import vllm_flags
from kvrelay.common.config.flags import FlagParser
from kvrelay.decode.role import DecodeRole
from kvrelay.router import main as router_main
from kvrelay.worker.program import run_worker
from tests.support.programs import ROOT
from tests.support.tools import CHART, helm

FLAGS_FILE = CHART / "files/flags.yaml"
MANIFESTS_FILE = ROOT / "deploy/kubernetes/kvrelay.yaml"
COMMAND = "python -m tests.deploy.generated_files"
_SECRETS = "secrets.existingSecret=kvrelay,secrets.tlsSecret=kvrelay-tls"


class _ParserBuiltError(Exception):
    """Ends a program just before it reads its command line."""


def parser_of(program):
    """The real parser of "router", "worker" or "serve"."""
    if program == "serve":
        serve.add_arguments(parser := FlagParser())
        return parser
    run = router_main._run if program == "router" else lambda: run_worker(DecodeRole)
    stop = {"autospec": True, "side_effect": _ParserBuiltError}
    with mock.patch.object(FlagParser, "parse_args", **stop) as parse_args:
        try:
            run()
        except _ParserBuiltError:
            return parse_args.call_args.args[0]
    raise AssertionError(f"the {program} read no command line")


def _takes(action, word):
    try:
        (action.type or str)(word)
    except (ValueError, argparse.ArgumentTypeError):
        return False
    return True


def _kind(action):
    if action.nargs == 0:
        return "switch"
    return "on-off" if _takes(action, "off") and not _takes(action, "other") else "value"


def flags_text():
    kinds = {
        program: {
            flag.action.option_strings[-1].removeprefix("--"): _kind(flag.action)
            for flag in parser_of(program).declared_flags
            if flag.action.option_strings and flag.action.dest != "help"
        }
        for program in ("router", "worker", "serve")
    }
    known = {name for flags in kinds.values() for name in flags}
    vllm = {name: vllm_flags.advice_for(name, known, "") for name in vllm_flags._SERVER_FLAGS}
    return (
        "# The flags of kvrelay-router, of the two worker programs and of `kvrelay serve`.\n"
        "# A switch takes no value. An on-off flag takes a word that YAML reads as a boolean.\n"
        "# The section vllm says what to write in place of vLLM's spellings.\n"
        f"# This file is written by: {COMMAND}\n"
    ) + yaml.safe_dump({**kinds, "vllm": vllm}, width=200)


def manifests_text():
    result = helm("template", "kvrelay", CHART, "--set", _SECRETS)
    assert result.returncode == 0, result.stderr
    return (
        "# The Helm chart, rendered with its defaults. Make the two Secrets first, as "
        "docs/deploying.md shows.\n# This file is the output of:\n"
        f"#   helm template kvrelay deploy/helm/kvrelay --set {_SECRETS}\n{result.stdout}"
    )


if __name__ == "__main__":
    FLAGS_FILE.write_text(flags_text())
    MANIFESTS_FILE.write_text(manifests_text())
