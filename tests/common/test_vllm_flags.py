"""vLLM's spelling of a flag gets an error that names ours."""

import re

import pytest

from kvrelay.cli.commands import batch, bench, chat, serve
from kvrelay.common.config import vllm_flags
from kvrelay.common.config.flags import (
    FlagParser,
    add_flags,
    add_model_argument,
    resolve_model_argument,
)
from kvrelay.common.config.settings import ModelSettings, RouterSettings
from kvrelay.common.errors import ConfigError
from tests.support.programs import ROOT, only_error, run

COMMANDS = {"serve": serve, "bench": bench, "chat": chat, "batch": batch}


def error_of(line):
    parser = FlagParser(prog="kvrelay")
    commands = parser.add_subparsers(parser_class=FlagParser)
    for name, module in COMMANDS.items():
        module.add_arguments(commands.add_parser(name))
    add_model_argument(router := commands.add_parser("router"))
    add_flags(router, ModelSettings, RouterSettings)
    with pytest.raises(ConfigError) as caught:
        resolve_model_argument(parser.parse_args(line.split()))
    return str(caught.value)


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("serve m --tensor-parallel-size 2", "use --tp-size."),
        ("serve --tensor-parallel-size 2 m", "use --tp-size."),
        ("serve m -tp 2", "use --tp-size."),
        ("serve m -pp=2", "use --pp-size."),
        ("serve m -q fp8", "use --quantization."),
        ("serve m --tensor-parallel 2", "use --tp-size."),
        ("serve m --max_model_len=8192", "use --context-length."),
        ("serve m --served_model_name x", "use --served-model-name."),
        ("serve m --decode-max-num-seqs 8", "use --decode-max-running-requests."),
        ("serve m --speculative-config.method ngram", "use --speculative-algorithm,"),
        ("serve m --no-async-scheduling", "use --overlap-schedule, with on or off"),
        ("serve m --enable-prefix-caching", "always on"),
        ("serve --model m", "as the first argument"),
        ("router m -tp 2", "use --tp-size (a flag of `kvrelay serve`, but not of this program)"),
        ("bench --num-prompts 5", "use --num-requests."),
        ("bench --port 8000", "use --url."),
        ("batch -i in -o out", "the input as the first argument"),
    ],
)
def test_the_error_names_our_flag(line, advice):
    assert advice in error_of(line)


def test_one_error_covers_every_flag_and_shows_no_value():
    error = error_of("serve m --block-size 32 --api_key hush --colour --max-num-seqs=hush")
    assert all(flag in error for flag in ("--page-size", "--api-key", "--colour", "--max-running"))
    assert "hush" not in error


@pytest.mark.parametrize(
    "line", ["serve m --colour", "serve m --max", "serve m --num-prompts 5", "chat --model m"]
)
def test_a_flag_with_no_counterpart_in_the_command_gets_no_advice(line):
    assert "vLLM" not in error_of(line)


def test_a_config_file_gets_the_advice_as_keys_with_their_lines(tmp_path):
    (path := tmp_path / "c.yaml").write_text("model: m\ntensor_parallel_size: 2\nmax-model-len: 9")
    assert error_of(f"serve --config {path}").splitlines() == [
        f"{path}:2: tensor-parallel-size: no such key. That is vLLM's spelling: use tp-size",
        f"{path}:3: max-model-len: no such key. That is vLLM's spelling: use context-length",
    ]


def test_all_advice_names_flags_that_exist():
    def flags_of(*modules):
        parsers = [FlagParser() for _ in modules]
        for module, parser in zip(modules, parsers, strict=True):
            module.add_arguments(parser)
        return {flag for p in parsers for flag in re.findall(r"--([\w-]+)", p.format_help())}

    for table, known in (
        (vllm_flags._SERVER_FLAGS, flags_of(serve)),
        (vllm_flags._CLIENT_FLAGS, flags_of(bench, chat, batch)),
    ):
        assert {flag for _, *ours in table.values() for flag in ours} <= known


def test_each_server_flag_in_the_docs_gets_advice():
    rows = re.findall(r"^\| (`--.*?) \|", (ROOT / "docs/vllm.md").read_text(), re.MULTILINE)
    flags = {flag for row in rows for flag in re.findall(r"`(--[\w-]+)", row)}
    flags -= {"--tool-call-parser", "--reasoning-parser", "--chat-template"}  # Ours too.
    assert len(flags) > 20
    assert error_of(f"serve m {' '.join(flags)}").count("vLLM's spelling") == len(flags)


@pytest.mark.slow
@pytest.mark.parametrize("program", ["kvrelay-prefill", "kvrelay-decode", "kvrelay-router"])
def test_the_role_binaries_give_the_advice(program):
    assert "use --context-length." in only_error(run(program, "m", "--max-model-len", 8))
