"""The host tier and storage behind a router, and stores that fail."""

import resource
import signal

import psutil
import pytest

from tests.support.models import random_tokens
from tests.support.programs import Cluster, only_error, patched, run, wait_for
from tests.support.quest import quest_logits
from tests.support.stores import mooncake_master

pytestmark = pytest.mark.slow

# With a file "slow" in the store's folder writes are slow, and with "fatal" one is cut short.
FAULTY_WRITES = """
import os, pathlib, time
from kvrelay.storage.local import folder_store as folder
write_all, at, written = folder._write_all, pathlib.Path({folder!r}), []
def faulty(fd, parts):
    if (at / "slow").exists():
        time.sleep(0.1)
    if (at / "fatal").exists() and (written.append(fd) or len(written) > 4):
        os.write(fd, parts[0])
        (at / "fatal").unlink()
        os.kill(os.getpid(), 9)
    write_all(fd, parts)
folder._write_all = faulty
"""


def served(cluster, prompt, decode="decode-0", **fields):
    """Returns the cached tokens."""
    reply = cluster.api.post(prompt, headers={"x-kvrelay-prefer": decode}, **fields).json()
    cluster.model.assert_greedy(prompt, reply["choices"][0]["token_ids"], 8)
    cluster.api.assert_clean()
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.fixture(scope="module")
def cluster(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("store")
    settings = {"max_total_tokens": 512, "host_cache_tokens": 1024, "storage_cache": folder}
    with Cluster(tiny(), enable_fault_injection=True, **settings) as cluster:
        command = patched("decode.main", FAULTY_WRITES.format(folder=str(folder)))
        cluster.folder = folder
        cluster.decodes = [cluster.worker("decode", command=command) for _ in range(3)]
        cluster.api = cluster.route([], cluster.decodes).wait_until_ready()
        yield cluster


def entries(cluster):
    return set(cluster.folder.glob("*/*.page"))


def test_a_prefix_pushed_down_to_the_host_keeps_its_credit_and_is_hit_there(cluster):
    api, prompt = cluster.api, random_tokens(200, "host")
    served(cluster, prompt, "decode-1")
    served(cluster, random_tokens(504, "large"), "decode-1")
    rows = api.http.post("/explain", json={"prompt": prompt}).json()["workers"]
    [chosen] = [row for row in rows if row["chosen"]]
    assert chosen["id"] == "decode-1"
    assert chosen["overlap_tokens"] == {"device": 0, "host": 192, "disk": 0}
    assert served(cluster, prompt, "any") == 192
    worker = api.workers()["decode-1"]
    assert worker["totals"]["hit_tokens"] == {"device": 0, "host": 192}
    assert worker["index"]["pages"] == {"device": 31, "host": 43, "disk": 43}
    assert worker["other_pages"]["host"]["cached"] == 43


def test_one_workers_prefix_serves_another_under_the_same_salt(cluster):
    prompt = random_tokens(200, "shared")
    served(cluster, prompt, cache_salt="a")
    assert [served(cluster, prompt, "decode-2", cache_salt=salt) for salt in "ba"] == [0, 192]
    assert cluster.api.total("decode-2", "hit_tokens")["storage"] == 192


def test_a_flipped_byte_is_a_miss_from_that_page_on(cluster):
    api, prompt = cluster.api, random_tokens(200, "flipped")
    served(cluster, prompt[:97])
    before = entries(cluster)
    served(cluster, prompt)
    api.flush()
    for path in entries(cluster) - before:
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 0x40
        path.write_bytes(data)
    assert served(cluster, prompt) == 96
    assert api.total("decode-0", "storage_failures") == 6
    assert served(cluster, prompt, "decode-1") == 192


def test_a_full_disk_stops_no_request_and_is_used_again_later(cluster):
    api, worker = cluster.api, psutil.Process(cluster.decodes[2].process.pid)
    before, limits = entries(cluster), worker.rlimit(resource.RLIMIT_FSIZE)
    worker.rlimit(resource.RLIMIT_FSIZE, (4000, limits[1]))
    served(cluster, random_tokens(200, "full"), "decode-2")
    assert api.total("decode-2", "storage_failures") > 0
    assert entries(cluster) == before
    worker.rlimit(resource.RLIMIT_FSIZE, limits)

    def is_written():
        served(cluster, random_tokens(200, "full"), "decode-2")
        return len(entries(cluster) - before) == 12

    wait_for(is_written, "the prefix to be stored", interval_s=0.3)


def test_a_worker_killed_in_a_write_changes_no_output(cluster):
    api, prompt = cluster.api, random_tokens(200, "killed")
    (cluster.folder / "fatal").touch()
    output = api.generate(prompt, 200, headers={"x-kvrelay-prefer": "decode-0"})
    assert cluster.decodes[0].process.wait(60) == -signal.SIGKILL
    cluster.model.assert_greedy(prompt, output, 200)
    api.wait_for_state("decode-0", "unreachable")
    assert served(cluster, prompt, "decode-1") >= 64


def test_a_worker_that_is_stopped_finishes_its_writes(cluster):
    api, prompt = cluster.api, random_tokens(400, "drained")
    (cluster.folder / "slow").touch()
    api.generate(prompt, 1, headers={"x-kvrelay-prefer": "decode-1"})
    cluster.decodes[1].process.terminate()
    assert cluster.decodes[1].process.wait(60) == 0
    api.wait_for_state("decode-1", "unreachable")
    assert served(cluster, prompt, "decode-2") == 384


def test_hisparse_stages_share_mooncake_store_and_outlive_its_master(tiny):
    sparse = {"enable_hisparse": True, "hisparse_top_k": 96, "max_total_tokens": 512, "pp_size": 2}
    model, prompts = tiny(), [random_tokens(300, seed) for seed in range(4)]
    with (
        mooncake_master() as master,
        Cluster(model, storage_cache=master.location, host_cache_tokens=8192) as cluster,
    ):
        prefill, decode = cluster.worker("prefill"), cluster.worker("decode", **sparse)
        api = cluster.route([prefill], [decode]).wait_until_ready()

        def check():
            for prompt, output in zip(prompts, api.generate_together(prompts, 24), strict=True):
                model.assert_greedy(prompt, output, 24, quest_logits(model, prompt, output, 96))
            api.flush()

        check()
        check()
        worker = api.workers()["decode-0"]
        hits = [api.total(name, "hit_tokens").get("storage", 0) for name in api.workers()]
        assert sum(hits) == 4 * 288
        assert worker["totals"]["hit_tokens"]["storage"] > 0
        assert worker["index"]["pages"] == {"external": 4 * 18}  # No lossy page is stored.
        master.kill()
        check()
        wait_for(lambda: api.total("decode-0", "storage_failures"), "the failures to be counted")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--storage-cache s3://bucket", "there is no store for s3://"),
        ("--overlap-schedule on --pp-size 2", "--overlap-schedule on does not work with --pp-size"),
    ],
)
def test_what_cannot_work_is_refused_at_start(tiny, flags, cause):
    assert cause in only_error(run("kvrelay", "serve", tiny().folder, "--port", 0, *flags.split()))
