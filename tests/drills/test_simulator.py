import json
import subprocess
import sys

import pytest

from kvrelay.drills.load.traces import TraceRequest
from kvrelay.drills.simulator.calibration import fit
from kvrelay.drills.simulator.costs import CostModel
from kvrelay.drills.simulator.simulation import SimulatedCluster, simulate
from tests.support.programs import only_error, run
from tests.support.traces import chat_trace, lines_of

# As the first release that had `--calibrate` wrote it.
COSTS_FORMAT_1 = """{"request_s": 0.01, "prefill_token_s": 0.0006, "attention_s": 0,
"step_s": 0.005, "stream_s": 0.001, "context_token_s": 1e-07, "format": 1}"""


@pytest.fixture
def trace(tmp_path):
    (path := tmp_path / "trace.jsonl").write_text(lines_of(chat_trace(num_chats=40, turns=6)))
    return path


def simulated(*arguments):
    result = run("kvrelay", "simulate", *arguments, "--json")
    assert (result.returncode, "simulated 1 of" in result.stderr) == (0, True), result.stderr
    return json.loads(result.stdout)


def test_prefill_queues_and_hits_as_worked_out_by_hand():
    requests = [(0, [0, 1]), (0, [0, 2]), (9, [3, 4, 5]), (20, [0, 1])]
    trace = [TraceRequest(at_s, 512 * len(blocks), 1, blocks) for at_s, blocks in requests]
    outcome = simulate(
        trace, SimulatedCluster("kv_aware", 1, 4), CostModel(0.5, 1 / 512, 0, 0, 0, 0)
    )
    assert outcome.ttfts_s == [2.5, 3.5, 3.5, 1.5]  # The third evicts blocks 1 and 2.
    assert (outcome.figures["hit_rate"], outcome.figures["imbalance"]) == (2 / 9, 1)


def test_decode_batches_and_waits_for_pages_as_worked_out_by_hand():
    trace = [TraceRequest(0, 500, outputs, [block]) for block, outputs in enumerate([3, 5, 2])]
    outcome = simulate(
        trace, SimulatedCluster("kv_aware", 1, 9, 1, 2), CostModel(0, 0, 0, 1, 0.5, 0)
    )
    # Steps of two streams take 2 s, and the third request gets the first's page after three.
    assert (outcome.ttfts_s[1:], outcome.figures["duration_s"]) == ([2, 8], 10)


def test_a_prefill_step_fills_its_token_budget_from_several_prompts():
    trace = [TraceRequest(0, 512, 1, [block]) for block in range(4)]
    cluster, costs = SimulatedCluster("kv_aware", 1, 9), CostModel(0, 1 / 512, 0, 0, 0, 0)
    assert simulate(trace, cluster, costs, chunk_size=256).ttfts_s == [1, 2, 3, 4]
    # The first prompt starts alone. The next step takes two prompts, and they finish together.
    assert simulate(trace, cluster, costs, chunk_size=1024).ttfts_s == [1, 3, 3, 4]


def test_a_small_request_overtakes_one_that_waits_for_pages_as_on_a_real_worker():
    requests = [(0, 1000, [0, 1]), (1, 1000, [2, 3]), (2, 500, [4])]
    trace = [TraceRequest(at_s, length, 10, blocks) for at_s, length, blocks in requests]
    result = simulate(trace, SimulatedCluster("kv_aware", 1, 9, 1, 3), CostModel(0, 0, 0, 1, 0, 0))
    assert result.ttfts_s == [1, 10, 1]


def test_the_command_does_not_import_torch(trace):
    code = "import sys; sys.modules['torch'] = None; from kvrelay.cli.main import main; main()"
    command = [sys.executable, "-P", "-c", code, "simulate", trace, "--ratios", "1:1"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_kv_aware_makes_the_caches_one_where_round_robin_does_not(trace, tmp_path):
    plot = tmp_path / "plot.png"
    runs = simulated(trace, "--workers", 4, "--blocks", 150, "--policy", "all", "--plot", plot)[
        "runs"
    ]
    aware, *blind = runs
    assert aware["hit_rate"] > 0.96 * aware["pooled_hit_rate"] > 0.6
    assert aware["imbalance"] < 1.1
    for other in blind:
        assert other["hit_rate"] < 0.7 * aware["hit_rate"]
        assert other["ttft_mean_s"] > 1.5 * aware["ttft_mean_s"]
    assert simulated(trace, "--workers", 4, "--blocks", 150, "--policy", "random") == runs[2]
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_ratios_trade_ttft_against_the_gap_between_tokens(trace, tmp_path):
    (costs := tmp_path / "costs.json").write_text(COSTS_FORMAT_1)
    more_prefill, more_decode = simulated(trace, "--ratios", "3:1,1:3", "--costs", costs)["runs"]
    assert more_prefill["ttft_mean_s"] < more_decode["ttft_mean_s"]
    assert more_prefill["token_gap_mean_s"] > more_decode["token_gap_mean_s"] > 0.006


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--policy", "best"], "'best' is not one of kv_aware"),
        (["--ratios", "3"], "'3' is not PREFILL:DECODE"),
        (["--plot", "no/where.png"], "there is no folder no"),
        (["--costs", __file__], "cannot read the costs"),
    ],
    ids=["policy", "ratio", "plot", "costs"],
)
def test_a_bad_argument_gets_one_line(trace, arguments, message):
    assert message in only_error(run("kvrelay", "simulate", trace, *arguments))


def test_a_fit_finds_the_costs_and_never_a_negative_one():
    rows = [[1, n, n * n / 2] for n in (128, 256, 512, 1024)]
    exact = [(row, 0.01 + 2e-3 * row[1] + 1e-6 * row[2]) for row in rows]
    assert fit(exact) == pytest.approx([0.01, 2e-3, 1e-6])
    assert fit([(row, row[1] ** 0.8) for row in rows])[2] == 0
