"""What `kvrelay batch` reads, writes, and resumes from."""

import gzip
import re
import sys
import tracemalloc
from contextlib import closing
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay.common.errors import ConfigError, KvrelayError
from kvrelay.drills.batch import input_file
from kvrelay.drills.batch.input_file import read_batch
from kvrelay.drills.batch.ledger import open_ledger
from kvrelay.drills.batch.output_file import OutputFile, Result
from tests.support.batches import read_results, refusal, request_line, run_batch, scripted_server

TEXT = request_line("a") + request_line("b", "é\u2028😀") + request_line("c")


@pytest.fixture
def job(tmp_path):
    with scripted_server() as server:
        source, out = tmp_path / "in.jsonl", tmp_path / "out.jsonl"

        def run(content=None, *flags):
            if content is not None:
                source.write_bytes(content if type(content) is bytes else content.encode())
            run_batch(source, "-o", out, "--url", server.url, "--concurrency", 1, *flags)
            return read_results(out)

        yield SimpleNamespace(run=run, server=server, source=source, out=out)


def test_results_have_openais_format_and_requests_go_in_the_background(job):
    lines = request_line("a", stream=True, stream_options={}, priority=-5, model="gpt")
    first, _ = job.run(lines + request_line("b", priority=9), "--model", "m", "--api-key", "k")
    assert first.pop("id").startswith("batch_req_")
    response = {"status_code": 200, "request_id": "r1", "body": {"echo": "a"}}
    assert first == {"custom_id": "a", "response": response, "error": None}
    assert job.server.bodies == [
        {"prompt": "a", "model": "m", "priority": 1},
        {"prompt": "b", "model": "m", "priority": 9},
    ]
    assert job.server.keys == {"Bearer k"}


@pytest.mark.parametrize(
    "content",
    [
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        gzip.compress(TEXT.encode()),
        "\n" + TEXT.replace("\n", " \n\n").rstrip(),
        "".join(reversed(TEXT.replace("\n", "\n\0").split("\0"))),
    ],
    ids=["BOM and CRLF", "UTF-16", "gzip", "blank lines", "another order"],
)
def test_a_file_saved_another_way_is_the_same_batch(job, content):
    results = job.run(TEXT)
    assert job.server.take_prompts() == ["a", "c", "é\u2028😀"]
    assert job.run(content) == results
    assert not job.server.bodies


BAD_LINES = [
    (b'{"custom_id": "x", ', None, "it is not JSON"),
    (b"[", None, "one whole object on each line"),
    (b"[1]", None, "not a JSON object"),
    (b"[" * 3000, None, "nested too deeply|not JSON"),
    (b'{"url": "/v1/completions", "body": {}}', None, "it has no custom_id"),
    (b'{"custom_id": ["x"]}', None, "custom_id must be a text"),
    (b'{"custom_id": "\\ud800", "url": "\\ud800"}', "\ud800", "url must be"),
    (b'{"custom_id": 7, "url": "/v1/completions"}', 7, "it has no body"),
    (b'{"custom_id": "x", "url": "/flush_cache", "body": {}}', "x", "url must be /v1/chat"),
    (b'{"custom_id": "x", "method": "GET"}', "x", "method must be POST"),
    (request_line("x", "é").strip().encode("latin-1"), "x", "is not UTF-8"),
    (request_line("a", "other").strip().encode(), None, 'line 1 already has the custom_id "a"'),
    (request_line("x", "y" * 9000).strip().encode(), None, "MiB long"),
]


@pytest.mark.parametrize(
    ("line", "custom_id", "cause"), BAD_LINES, ids=[cause for *_, cause in BAD_LINES]
)
def test_a_bad_line_costs_only_itself(job, monkeypatch, line, custom_id, cause):
    monkeypatch.setattr(input_file, "MAX_LINE_CHARS", 4000)
    results = job.run(request_line("a").encode() + line + b"\n" + request_line("c").encode())
    assert job.server.take_prompts() == ["a", "c"]
    assert [result["custom_id"] for result in results] == ["a", custom_id, "c"]
    assert results[1]["response"] is None
    assert re.match(f"line 2: .*({cause})", results[1]["error"]["message"])
    assert job.run() == results


def test_no_depth_of_nesting_stops_the_run(job):
    """Python's limit on nesting depends on the caller's stack, which is deeper when sending."""
    depths = [100, *range(101, sys.getrecursionlimit(), 2)]
    lines = [request_line(str(n), x="?").replace('"?"', "[" * n + "]" * n) for n in depths]
    results = job.run("".join(lines))
    assert len(results) == len(depths)
    assert results[0]["error"] is None
    assert all("nested too deeply" in result["error"]["message"] for result in results[100:])


def test_a_mended_line_is_sent_and_its_error_is_removed(job):
    job.server.script = lambda body: body["prompt"] == "long" and refusal(400, "too long")
    results = job.run(request_line("a", "long") + "oops\n" + request_line("c"))
    assert results[0]["response"]["status_code"] == 400
    assert results[0]["error"] == {"code": "invalid_request", "message": "line 1: too long"}
    job.server.take_prompts()
    job.out.chmod(0o600)
    results = job.run(request_line("a") + request_line("b") + request_line("c"))
    assert job.server.take_prompts() == ["a", "b"]
    assert [(r["custom_id"], r["error"]) for r in results] == [(name, None) for name in "cab"]
    assert job.out.stat().st_mode & 0o777 == 0o600
    assert sorted(job.out.parent.iterdir()) == [job.source, job.out]


def test_a_refused_request_is_sent_again_only_when_asked(job):
    job.server.script = lambda body: refusal(404)
    for expected in (["a"], []):
        with pytest.raises(KvrelayError, match="every request failed"):
            job.run(request_line("a"))
        assert job.server.take_prompts() == expected
    job.server.script = lambda body: None
    assert [result["error"] for result in job.run(None, "--retry-failed")] == [None]


@pytest.mark.parametrize("changed", [request_line("a", "new"), request_line("z", "new")])
def test_the_result_of_a_changed_or_removed_request_is_neither_reused_nor_lost(job, changed):
    job.run(request_line("a") + request_line("b"))
    before = job.out.read_bytes()
    with pytest.raises(ConfigError, match=r'custom_id "a".*--drop-stale'):
        job.run(changed + request_line("b"))
    assert job.out.read_bytes() == before
    results = job.run(None, "--drop-stale")
    assert [result["response"]["body"]["echo"] for result in results] == ["b", "new"]
    assert job.server.take_prompts() == ["a", "b", "new"]


@pytest.mark.parametrize("content", [b"my notes", b"{\n}\n", TEXT.encode(), b"\x89PNG\r\n\0"])
def test_an_output_that_is_some_other_file_is_left_alone(job, content):
    job.out.write_bytes(content)
    with pytest.raises(ConfigError, match=r"line 1 of .* is not a result"):
        job.run(TEXT, "--drop-stale")
    assert job.out.read_bytes() == content


@pytest.mark.parametrize("link", ["symlink_to", "hardlink_to"])
def test_an_output_that_is_the_input_is_refused(job, link):
    job.source.write_text(TEXT)
    getattr(job.out, link)(job.source)
    with pytest.raises(ConfigError, match="is the input"):
        job.run()


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "cannot read"), ("\n", "no request$"), ("a,b", "Line 1: it is not")],
)
def test_an_input_with_no_request_makes_no_output(job, content, cause):
    with pytest.raises(ConfigError, match=cause):
        job.run(content)
    assert not job.out.exists()


def test_a_second_run_is_refused_even_after_the_first_has_rewritten_the_file(job):
    job.run(TEXT)
    job.out.write_bytes(b"\n" + job.out.read_bytes())
    inode = job.out.stat().st_ino
    with open_ledger(read_batch(job.source, None)) as ledger, closing(OutputFile(job.out)) as first:
        first.resume(ledger, retry_failed=False, drop_stale=False)
        assert job.out.stat().st_ino != inode
        with pytest.raises(ConfigError, match="another `kvrelay batch` is writing"):
            job.run()
    assert len(job.run()) == 3


def finish(source, out):
    """Give each line that lacks a result one, and return how many did."""
    with open_ledger(read_batch(source, None)) as ledger, closing(OutputFile(out)) as output:
        output.resume(ledger, retry_failed=False, drop_stale=False)
        num_earlier = output.num_results
        for line in ledger.unanswered():
            output.append(Result(line.result_id, line.custom_id, {"body": line.body}, None))
        return output.num_results - num_earlier


@settings(max_examples=60)
@given(cuts=st.lists(st.tuples(st.integers(0, 450), st.integers(0, 3)), min_size=1, max_size=3))
def test_a_kill_at_any_byte_loses_only_the_results_that_were_not_whole(tmp_path_factory, cuts):
    source, out = (folder := tmp_path_factory.mktemp("cut")) / "in", folder / "out"
    source.write_text(TEXT)
    finish(source, out)
    whole = out.read_bytes()
    for cut, num_zeros in cuts:
        out.write_bytes(whole[:cut] + b"\0" * num_zeros)
        assert finish(source, out) == whole[cut + (not num_zeros) :].count(b"\n")
        assert out.read_bytes() == whole


def test_neither_file_is_held_in_memory(tmp_path):
    source, out = tmp_path / "in", tmp_path / "out"
    source.write_text("".join(request_line(str(n), "x" * 20_000) for n in range(400)))
    tracemalloc.start()
    try:
        assert (finish(source, out), finish(source, out)) == (400, 0)
        assert tracemalloc.get_traced_memory()[1] < source.stat().st_size / 8
    finally:
        tracemalloc.stop()
