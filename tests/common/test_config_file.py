import pytest

from kvrelay.cli.commands import serve
from kvrelay.common.config.flags import (
    FlagParser,
    read_flags,
    read_router_plan,
    resolve_model_argument,
)
from kvrelay.common.config.settings import EngineSettings, WorkerSettings
from kvrelay.common.errors import ConfigError
from tests.support.programs import ROOT, run

TEXT = """\
model: some/model
decode: 2  # A comment.
max_total_tokens: 4096
decode-max-total-tokens: 512
prefill-page-size: 32
kv-checksums: off
api-key: 0123
enable-hisparse: yes
log-requests: false
revision:
kv-events-config: {topic: kv, hwm: 5}
"""


@pytest.fixture
def parse(tmp_path):
    def parse(content, *flags):
        (path := tmp_path / "c.yaml").write_bytes(
            content if type(content) is bytes else content.encode()
        )
        serve.add_arguments(parser := FlagParser())
        resolve_model_argument(args := parser.parse_args(["--config", str(path), *flags]))
        return args

    return parse


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        f"---\n{TEXT}\n\n",
    ],
    ids=["plain", "BOM and CRLF", "UTF-16", "a document marker"],
)
def test_keys_are_flags(parse, content):
    args = parse(content)
    front, worker = read_router_plan(args), read_flags(args, WorkerSettings)
    prefill, decode = (read_flags(args, EngineSettings, role) for role in ("prefill", "decode"))
    assert (front.model.model, front.model.revision, args.decode) == ("some/model", None, 2)
    assert (prefill.max_total_tokens, decode.max_total_tokens, prefill.page_size) == (4096, 512, 32)
    assert (front.router.api_key, front.router.log_requests, decode.enable_hisparse) == (
        "0123",
        False,
        True,
    )
    assert (worker.kv_checksums, worker.kv_events_config.hwm) == ("off", 5)


def test_a_flag_beats_the_file_and_the_file_beats_the_environment(parse, monkeypatch):
    monkeypatch.setenv("KVRELAY_API_KEY", "of the environment")
    monkeypatch.setenv("KVRELAY_ADMIN_KEY", "also\n")
    monkeypatch.setenv("KVRELAY_MODEL", "a/default")
    args = parse(TEXT, "--max-total-tokens=64", "--decode=3")
    assert (read_flags(args, EngineSettings, "decode").max_total_tokens, args.decode) == (64, 3)
    front = read_router_plan(args)
    assert (front.model.model, front.router.api_key, front.router.admin_key) == (
        "some/model",
        "0123",
        "also",
    )
    assert "0123" not in repr(front)
    assert (parse(TEXT, "other/model").model, parse("").model) == ("other/model", "a/default")


def test_every_mistake_is_named_with_its_line_and_no_key_is_shown(parse):
    text = "model: m\npolcy: random\ndecode: many\nmodel: n\ncluster-secret: hush\nprefill: {a: 1}"
    with pytest.raises(ConfigError) as caught:
        parse(text + "\nmulti-node: 2", "--decode=1")
    assert [line.partition("c.yaml:")[2] for line in str(caught.value).splitlines()] == [
        "2: polcy: no such key. Did you mean policy?",
        "3: decode: 'many' is not a whole number from 1 to 256",
        "4: model: it is set on line 1 already",
        "5: cluster-secret: it must have 16 or more characters, and no blank at its ends",
        "6: prefill: it takes one value. A role's own setting is a key like decode-tp-size",
        "7: multi-node: it must be true or false",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: m\n\tapi-key: hush", "c.yaml:2: it is not YAML"),
        ("api-key: *hush", "undefined alias"),
        ("{api-key:hush}", "no such key"),
        ("api-key: #hush", "api-key: it is empty"),
        ("transfer-backend: nixel", "c.yaml:1: transfer-backend: nixel is not one of auto, shm"),
        ("- a list", "keys and values"),
        ("model: m\n---\nmodel: n", "c.yaml:2: it is not YAML"),
        ("\0", "is not YAML"),
        ("model: café".encode("cp1252"), "c.yaml is not UTF-8 text"),
        ("decode: 1", "required: MODEL"),
    ],
)
def test_a_file_that_is_no_config(parse, monkeypatch, text, message):
    monkeypatch.delenv("KVRELAY_MODEL", raising=False)
    with pytest.raises(ConfigError, match=message) as caught:
        parse(text)
    assert "hush" not in str(caught.value)


@pytest.mark.parametrize("path", sorted(ROOT.glob("deploy/ray/*.yaml")), ids=lambda path: path.name)
def test_the_examples_are_valid(parse, path):
    assert parse(path.read_text()).decode


def test_the_router_takes_lists_of_workers_and_starts_nothing_on_a_mistake(tmp_path):
    (path := tmp_path / "c.yaml").write_text("decode: [a:1, b:2]\nprefill: [nowhere]")
    result = run("kvrelay-router", "m", "--config", path)
    assert (
        result.stderr == f"kvrelay-router: error: {path}:2: prefill: 'nowhere' is not HOST:PORT\n"
    )
