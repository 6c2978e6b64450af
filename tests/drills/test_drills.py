"""`kvrelay drill` on clusters of its own."""

import json
import re

import psutil
import pytest

from kvrelay.drills.faults.catalog import DRILLS
from kvrelay.drills.faults.soak import memory_growth
from tests.support.pair import need_backend
from tests.support.programs import BIN, Program, is_running, only_error, run, wait_for

TRANSFER_DRILLS = [
    "kill-during-transfer",
    "pause-sender",
    *(n for n in DRILLS if n.endswith("-transfer") and "kill" not in n),
]


def drill(model, folder, *arguments):
    """Also checks that it leaves no process behind."""
    command = ["drill", *arguments, "--model", model.folder, "--device", "cpu", "--out", folder]
    seen = set()

    def has_ended():
        seen.update(psutil.Process(program.process.pid).children(recursive=True))
        return program.process.poll() is not None

    with Program(BIN / "kvrelay", *command) as program:
        wait_for(has_ended, "the drills", 580, interval_s=1)
        assert program.process.returncode == 0
    assert not [process for process in seen if is_running(process)]
    return json.loads((folder / "report.json").read_text())


@pytest.mark.slow
def test_every_drill_passes_and_is_reported(tiny, tmp_path):
    need_backend("shm")
    report = drill(tiny(), tmp_path, "--dtype", "bfloat16", "--prefill", 1)
    assert [(each["name"], each["fired"]) for each in report["drills"]] == [
        (n, True) for n in DRILLS
    ]
    assert report["compared"].startswith("tokens, text and usage")
    log, page = ((tmp_path / name).read_text() for name in ("cluster.log", "timeline.html"))
    assert ("over shm" in log, "Traceback" in log) == (True, False)
    assert all(f'class="{kind}"' in page for kind in ("fault", "stall", "dead", "streaming"))
    assert not re.search(r"src=|href=\"[^#]|url\(|@import", page)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["tcp", "mooncake", "nixl"])
def test_the_transfer_drills_pass_on_the_other_backends(tiny, tmp_path, backend):
    need_backend(backend)
    shape = ["--prefill", 1, "--decode", 1, "--transfer-backend", backend]
    assert len(drill(tiny(), tmp_path, *TRANSFER_DRILLS, *shape)["drills"]) == 5
    assert f"over {backend}" in (tmp_path / "cluster.log").read_text()


def test_the_list_and_a_misspelt_name():
    listed = json.loads(run("kvrelay", "drill", "--list", "--json").stdout)["drills"]
    assert {"kill-prefill", "kill-decode", "kill-during-transfer"} < {d["name"] for d in listed}
    assert "Did you mean kill-decode?" in only_error(run("kvrelay", "drill", "kill-decoder"))


def test_a_soak_fails_on_memory_that_grows_and_not_on_restarts():
    def rounds(router, decode):
        return [
            {"rss_bytes": {"router": r, "decode-0": d}} for r, d in zip(router, decode, strict=True)
        ]

    assert memory_growth(rounds([100] * 6, [300, 200, 300, 250, 200, 301]))["flat"]
    assert not memory_growth(rounds(range(100, 130, 5), [300] * 6))["flat"]
