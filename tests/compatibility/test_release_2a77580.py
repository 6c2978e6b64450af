"""What worked at release 2a77580 still works, unless CHANGELOG.md gives its upgrade step.

The folder release_2a77580/ was recorded with that commit, and must never be edited:

- interface.json: each command's flags, the docs' example of `/cluster`, the metrics, and a request.
- model/ and pages/: a tiny model, and the storage folder that a cluster wrote for that request.
- calibration.json: the output of `kvrelay bench --calibrate`.
- plug_in.py and sqlite_store.py: a transfer backend and a store that follow that commit's docs.
"""

import importlib
import json
import re
import shutil

import pytest

from kvrelay.cache import BasePrefixCache, KVCacheEventRecorder
from kvrelay.transfer import CommonKVReceiver, CommonKVSender, KVPoll
from tests.support.models import Model, random_tokens
from tests.support.plug_ins import RELEASE, install_plug_ins
from tests.support.programs import ROOT, Cluster, run, wait_for
from tests.support.traces import chat_trace, lines_of

INTERFACE = json.loads((RELEASE / "interface.json").read_text())
MODEL = Model(RELEASE / "model")
# Keys of `/cluster` whose own keys are data, such as the names of backends or tiers.
COUNTS_BY_NAME = {"received_tokens", "hit_tokens", "received_pages"}


def without_upgrade_step(names):
    """The names that no upgrade step declares gone, in the words "`NAME` is gone"."""
    changelog = " ".join((ROOT / "CHANGELOG.md").read_text().split())
    return {name for name in names if f"`{name}` is gone" not in changelog}


def key_paths(value, path=""):
    if isinstance(value, list):
        return {found for item in value for found in key_paths(item, path)}
    if not isinstance(value, dict) or path.rpartition(".")[2] in COUNTS_BY_NAME:
        return set()
    paths = {f"{path}.{key}": item for key, item in value.items()}
    return set(paths).union(*(key_paths(item, name) for name, item in paths.items()))


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Prefill reads the release's pages. Decode stores through the release's plug-in."""
    folder = tmp_path_factory.mktemp("release")
    pages = shutil.copytree(RELEASE / "pages", folder / "pages")
    env = install_plug_ins(folder)
    settings = {"transfer_backend": "files", "enable_fault_injection": True}
    with Cluster(MODEL, host_cache_tokens=8192, **settings) as cluster:
        prefill = cluster.worker("prefill", env=env, storage_cache=pages)
        store = f"sqlite://{folder}/pages.db"
        decode = cluster.worker("decode", env=env, storage_cache=store, max_local_prefill_tokens=0)
        cluster.api = cluster.route([prefill], [decode]).wait_until_ready()
        cluster.api.generate(random_tokens(100, "split"))
        cluster.api.assert_clean()
        yield cluster


@pytest.mark.parametrize("command", INTERFACE["flags"])
def test_a_command_still_takes_its_flags(command):
    result = run(*command.split(), "--help")
    assert result.returncode == 0, result.stderr
    today = set(re.findall(r"(?m)(?:^  |, )(--[a-z][\w-]*)", result.stdout))
    assert not without_upgrade_step(set(INTERFACE["flags"][command].split()) - today)


def test_the_python_names_are_still_exported():
    exported = {
        "kvrelay.transfer": ["OneSidedBackend", "BackendContext"],
        "kvrelay.storage": ["Store", "Buffer"],
    }
    for module, names in exported.items():
        assert set(names) <= set(dir(importlib.import_module(module)))
    recorder = KVCacheEventRecorder(enabled=True, page_size=16)
    assert {"record_store", "record_remove", "enqueue"} <= set(dir(recorder))
    recorder.record_all_cleared()
    assert len(recorder.take()) == 1
    assert callable(BasePrefixCache.take_events)
    states = {"Failed", "Bootstrapping", "WaitingForInput", "Transferring", "Success"}
    assert states <= set(KVPoll.__members__)
    for base in (CommonKVSender, CommonKVReceiver):
        assert base.__abstractmethods__ >= {"poll", "failure_exception"}
        assert {"abort", "clear"} <= set(dir(base))


def test_the_calibration_file_still_opens(tmp_path):
    (trace := tmp_path / "trace.jsonl").write_text(lines_of(chat_trace(4, 2)))
    result = run("kvrelay", "simulate", trace, "--costs", RELEASE / "calibration.json", "--json")
    assert result.returncode == 0, result.stderr
    assert "ttft_mean_s" in result.stdout


def test_the_page_folder_still_gives_hits(cluster):
    stored = INTERFACE["stored_request"]
    assert cluster.api.generate(stored["prompt"]) == stored["output"]
    assert cluster.api.total("prefill-0", "hit_tokens")["storage"] == 48


def test_the_plug_ins_still_move_and_store_pages(cluster):
    def totals():
        cluster.api.assert_clean()
        totals = cluster.api.workers()["decode-0"]["totals"]
        return totals["received_tokens"]["files"], totals["written_tokens"]["storage"]

    received, written = totals()
    prompt = random_tokens(100, "plug-ins")
    MODEL.assert_greedy(prompt, cluster.api.generate(prompt), 8)
    assert totals() == (received + 99, written + 96)


def test_cluster_still_has_its_keys(cluster):
    cluster.api.generate(random_tokens(10, "keys"), 20)
    today = key_paths(cluster.api.http.get("/cluster").json())
    missing = key_paths(INTERFACE["cluster"]) - today
    assert not without_upgrade_step(path.rpartition(".")[2] for path in missing), missing


def test_the_metrics_are_still_exported(cluster):
    today = set(re.findall(r"(?m)^# TYPE (\S+)", cluster.api.http.get("/metrics").text))
    assert not without_upgrade_step(set(INTERFACE["metrics"]) - today)


def test_the_routes_still_answer(cluster):
    http, completion = cluster.api.http, {"prompt": "Hi", "max_tokens": 1}
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    name = http.get("/v1/models").json()["data"][0]["id"]
    fault = {"point": "step", "action": "delay", "delay_s": 0.001}
    requests = [
        ("POST", "/v1/completions", completion),
        ("POST", "/v1/chat/completions", chat),
        ("GET", f"/v1/models/{name}", None),
        *(("GET", path, None) for path in ("/v1/openapi.json", "/health", "/ready")),
        ("POST", "/flush_cache?worker=decode-0", None),
        ("POST", "/explain", completion),
        ("POST", "/workers/decode-0/faults", fault),
        ("DELETE", "/workers/decode-0/faults", None),
        ("GET", "/holdings?request_prefix=a", None),
        ("POST", "/workers/prefill-0/drain", {"timeout_s": 1}),
        ("POST", "/workers/prefill-0/drain", {"undo": True}),
    ]
    for method, path, body in requests:
        response = http.request(method, path, json=body)
        assert response.status_code == 200, (path, response.text)
    address = cluster.api.workers()["prefill-0"]["address"]
    assert http.delete("/workers/prefill-0").status_code == 200
    assert http.post("/workers", json={"role": "prefill", "address": address}).is_success
    wait_for(lambda: len(cluster.api.workers()) == 2, "the prefill worker to be back")
    # Only `kvrelay serve` can start workers, and a plain router says so.
    assert "kvrelay serve" in http.post("/scale", json={"decode": 2}).text
