import json
import random
import subprocess
import sys

import pytest

from kvrelay.cache.allocator import PageAllocator
from kvrelay.cache.events import KVCacheEventRecorder
from kvrelay.cache.radix import RadixCache
from kvrelay.common.config.settings import LatencyTargets
from kvrelay.drills.load.traces import TraceRequest
from kvrelay.drills.simulator.calibration import fit
from kvrelay.drills.simulator.costs import CostModel
from kvrelay.drills.simulator.settings import (
    SimulatedAutoscaling,
    SimulatedCluster,
    SimulationSettings,
)
from kvrelay.drills.simulator.simulation import Simulation, Workload
from kvrelay.drills.simulator.worker import scheduler
from kvrelay.drills.simulator.worker.cache import SimulatedCache
from tests.support.programs import only_error, run
from tests.support.synthetic_traces import GPU_COSTS, unshared_trace
from tests.support.traces import chat_trace, lines_of

# As the first release that had `--calibrate` wrote it.
COSTS_FORMAT_1 = """{"request_s": 0.01, "prefill_token_s": 0.0006, "attention_s": 0,
"step_s": 0.005, "stream_s": 0.001, "context_token_s": 1e-07, "format": 1}"""


@pytest.fixture
def trace(tmp_path):
    (path := tmp_path / "trace.jsonl").write_text(lines_of(chat_trace(num_chats=40, turns=6)))
    return path


def simulate(trace, cluster, costs, *, ttft_s=100, itl_s=None, **flags):
    settings = SimulationSettings(LatencyTargets(ttft_s, itl_s), **flags)
    return Simulation(Workload(trace), cluster, costs, settings).run()


def ratio(prefill, decode, blocks=800):
    return SimulatedCluster("kv_aware", prefill, blocks, decode, blocks)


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
    trace = [TraceRequest(0, 500, outputs, [block]) for block, outputs in enumerate([4, 6, 2])]
    outcome = simulate(
        trace, ratio(0, 1, blocks=2), CostModel(0, 0, 0, 1, 0.5, 0), chunked_prefill_size=512
    )
    # The first prompt takes a step of 1 s, and the second shares a step of 1.5 s with one stream.
    # Steps of two streams take 2 s, and the third prompt gets the first's page after three.
    assert (outcome.ttfts_s, outcome.longest_gaps_s) == ([2.5, 4.5, 12], [2, 2, 2])


def test_a_prefill_step_fills_its_token_budget_from_several_prompts_and_pays_the_step_cost():
    trace = [TraceRequest(0, 512, 1, [block]) for block in range(4)]
    cluster, costs = SimulatedCluster("kv_aware", 1, 9), CostModel(0, 1 / 512, 0, 0.5, 0, 0)
    assert simulate(trace, cluster, costs, chunked_prefill_size=256).ttfts_s == [2, 4, 6, 8]
    # The first prompt starts alone. The next step takes two prompts, and they finish together.
    assert simulate(trace, cluster, costs, chunked_prefill_size=1024).ttfts_s == [1.5, 4, 4, 5.5]


def test_a_small_request_overtakes_one_that_waits_for_pages_as_on_a_real_worker():
    requests = [(0, 1000, [0, 1]), (1, 1000, [2, 3]), (2, 500, [4])]
    trace = [TraceRequest(at_s, length, 10, blocks) for at_s, length, blocks in requests]
    result = simulate(
        trace, ratio(0, 1, blocks=3), CostModel(0, 0, 0, 1, 0, 0), chunked_prefill_size=1024
    )
    assert result.ttfts_s == [2, 12, 3]  # The third waits only for the step in progress.


STREAM_THEN_PROMPT = [TraceRequest(0, 10, 1000, [0]), TraceRequest(1, 4096, 1, [*range(1, 9)])]
MILLISECOND_COSTS = CostModel(0, 1e-3, 0, 0.01, 0, 0)


def test_one_stall_makes_a_stream_bad_although_its_mean_gap_is_short():
    result = simulate(
        STREAM_THEN_PROMPT, ratio(0, 1), MILLISECOND_COSTS, itl_s=0.1, chunked_prefill_size=4096
    )
    assert result.longest_gaps_s[0] == pytest.approx(4.106)
    assert result.figures["token_gap_mean_s"] < 0.02
    assert result.figures["attainment"] == 0.5


def test_the_gap_target_sizes_a_local_prompts_chunks():
    result = simulate(STREAM_THEN_PROMPT, ratio(0, 1), MILLISECOND_COSTS, itl_s=0.1)
    assert 0.05 < result.longest_gaps_s[0] <= 0.1
    assert 4.5 < result.ttfts_s[1] < 5  # Each of some 64 chunks pays for a step.


def test_prompts_spill_to_decode_workers_unless_the_local_limit_is_fixed():
    trace = unshared_trace(200, per_s=6, input_tokens=8000, output_tokens=20)
    targets = {"ttft_s": 2, "itl_s": 0.05}
    chosen = simulate(trace, ratio(1, 2), GPU_COSTS, **targets).figures
    fixed = simulate(trace, ratio(1, 2), GPU_COSTS, **targets, max_local_prefill_tokens=0).figures
    assert (fixed["local_prefill_share"], 0.2 < chosen["local_prefill_share"] < 0.7) == (0, True)
    assert (chosen["attainment"], fixed["attainment"] < 0.8) == (1, True)
    assert fixed["prefill_load"] > 1.2


def test_workers_that_share_cores_slow_each_other():
    trace = [TraceRequest(0, 4096, 1, [*range(n, n + 8)]) for n in (0, 8)]
    cluster, flags = SimulatedCluster("kv_aware", 2, 99), {"chunked_prefill_size": 64}
    alone = simulate(trace, cluster, MILLISECOND_COSTS, **flags).ttfts_s
    shared = simulate(trace, cluster, MILLISECOND_COSTS, **flags, shared_cores=True).ttfts_s
    assert shared == pytest.approx([2 * ttft_s for ttft_s in alone], rel=0.03)


@pytest.mark.parametrize("chunk", [None, 256])
def test_jumping_over_like_steps_gives_what_single_steps_give(monkeypatch, chunk):
    trace = unshared_trace(60, per_s=2, input_tokens=9000, output_tokens=100)
    flags = {"ttft_s": 3, "itl_s": 0.04, "chunked_prefill_size": chunk}
    jumped = simulate(trace, ratio(0, 1), GPU_COSTS, **flags).figures
    monkeypatch.setattr(scheduler.StreamBatch, "steps_to_next_event", 1)
    stepped = simulate(trace, ratio(0, 1), GPU_COSTS, **flags).figures
    for key in ("ttft_mean_s", "token_gap_mean_s", "longest_gap_mean_s", "duration_s"):
        assert jumped[key] == pytest.approx(stepped[key], rel=0.03)


@pytest.mark.parametrize("seed", range(5))
def test_the_simulated_cache_finds_and_holds_what_the_radix_cache_does(seed):
    dice, prompts, held = random.Random(seed), [[0]], []
    simulated_cache = SimulatedCache("worker", "decode", 24)
    radix = RadixCache(PageAllocator(24), 1, KVCacheEventRecorder(False, 1))
    for number in range(1, 400):
        if held and dice.random() < 0.5:
            ours, table = held.pop(dice.randrange(len(held)))
            simulated_cache.release(ours)
            radix.release(table)
        earlier, spare = dice.choice(prompts[-9:]), dice.randrange(3)
        prompts.append(blocks := earlier[: dice.randrange(9)] + [9 * number + n for n in range(3)])
        table, ours = radix.acquire(blocks, None), simulated_cache.hold(blocks, spare)
        assert radix.grow(table, len(blocks) + spare) == bool(ours)
        if ours:
            assert ours.num_found == table.num_shared
            radix.insert(table, blocks)
            held.append((ours, table))
        else:
            radix.release(table)
            radix_held = radix.counts().held
            assert simulated_cache.num_held == radix_held
            if num_found := radix.cached_length(blocks, None):  # `acquire` has used the prefix.
                simulated_cache.touch(blocks[:num_found])


def test_autoscaling_switches_roles_when_the_mix_shifts_and_loses_no_request():
    prompts = unshared_trace(900, per_s=9, input_tokens=10000, output_tokens=20)
    outputs = unshared_trace(900, per_s=6, input_tokens=500, output_tokens=1500, after=prompts)
    flags = {"ttft_s": 5, "itl_s": 0.05, "autoscaling": SimulatedAutoscaling(5, 5)}
    figures = simulate(prompts + outputs, ratio(0, 5), GPU_COSTS, **flags).figures
    prefills = [decision["prefill"] for decision in figures["decisions"]]
    peak = prefills.index(max(prefills))
    assert (max(prefills) >= 3, prefills[-1]) == (True, 0)
    assert prefills == sorted(prefills[:peak]) + sorted(prefills[peak:], reverse=True)
    assert figures["attainment"] > 0.97


@pytest.mark.slow
def test_an_added_worker_helps_only_after_its_startup_time_but_costs_from_the_decision():
    trace = unshared_trace(900, per_s=6, input_tokens=8000, output_tokens=20)

    def figures(startup_s):
        flags = {"ttft_s": 5, "itl_s": 0.05, "autoscaling": SimulatedAutoscaling(1, 3, startup_s)}
        return simulate(trace, ratio(0, 1), GPU_COSTS, **flags).figures

    quick, slow = figures(1), figures(100)
    assert quick["attainment"] > slow["attainment"] + 0.15
    for result in (quick, slow):
        added_s = [each["time_s"] for each in result["decisions"] if "add 1" in each["decision"]]
        paid_s = sum(trace[-1].arrival_s - since_s for since_s in [0, *added_s])
        assert (len(added_s), 3600 * result["worker_hours"]) == (2, pytest.approx(paid_s, rel=0.01))


@pytest.mark.parametrize("seed", range(6))
def test_every_token_is_generated_and_every_block_and_claim_is_released(seed):
    dice, trace = random.Random(seed), []
    for _ in range(4):
        lengths = dice.choice([(30000, 30), (200, 3000), (4000, 1), (9000, 400)])
        trace += unshared_trace(70, dice.choice([0.5, 1, 6]), *lengths, after=trace)
    settings = SimulationSettings(
        LatencyTargets(dice.choice([0.5, 5]), dice.choice([None, 0.02, 0.1])),
        autoscaling=SimulatedAutoscaling(1, 4, startup_s=dice.choice([0, 30])),
        shared_cores=seed == 0,
    )
    simulation = Simulation(Workload(trace), ratio(3, 2, 200), GPU_COSTS, settings)
    assert simulation.run().figures["decisions"]
    for request in simulation._requests:
        assert request.num_outputs == request.recorded.output_tokens
        assert request.arrival_s < request.first_token_s <= request.last_token_s
    for worker in simulation._controller.workers:
        view = worker.view
        assert (worker.cache.num_held, view.num_requests, view.load_tokens) == (0, 0, 0)
        assert (view.index.num_expected, len(view.prompt_queue)) == (0, 0)


def test_the_order_of_sizes_changes_nothing_and_the_assumed_rate_is_printed(trace):
    forward = run("kvrelay", "simulate", trace, "--ratios", "3:1,0:2", "--json")
    runs = json.loads(forward.stdout)["runs"]
    assert simulated(trace, "--ratios", "0:2,3:1")["runs"] == runs[::-1]
    assert f"computes {runs[0]['prefill_rate']:,.0f} prompt tokens a second" in forward.stderr
    assert (runs[1]["workers"], runs[1]["local_prefill_share"]) == (0, 1)


def test_only_a_cluster_that_cannot_keep_up_gets_a_warning(trace):
    result = run("kvrelay", "simulate", trace, "--workers", "1,8", "--prefill-rate", 1000)
    warnings = [line for line in result.stderr.splitlines() if "exceeds the capacity" in line]
    assert (len(warnings), "of 1 workers" in warnings[0]) == (1, True)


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
        (["--autoscale"], "--autoscale needs --ratios"),
        (["--tp-size", "2"], "--tp-size need --gpu"),
        (["--plot", "no/where.png"], "there is no folder no"),
        (["--costs", __file__], "cannot read the costs"),
    ],
    ids=["policy", "ratio", "autoscale", "tp-size", "plot", "costs"],
)
def test_a_bad_argument_gets_one_line(trace, arguments, message):
    assert message in only_error(run("kvrelay", "simulate", trace, *arguments))


def test_a_fit_finds_the_costs_and_never_a_negative_one():
    rows = [[1, n, n * n / 2] for n in (128, 256, 512, 1024)]
    exact = [(row, 0.01 + 2e-3 * row[1] + 1e-6 * row[2]) for row in rows]
    assert fit(exact) == pytest.approx([0.01, 2e-3, 1e-6])
    assert fit([(row, row[1] ** 0.8) for row in rows])[2] == 0


def test_a_decode_worker_does_not_count_a_prefix_that_is_still_on_its_way_as_cached():
    trace = [TraceRequest(at_s, 4096, 9, [*range(8)]) for at_s in (0, 0.1, 60)]
    figures = simulate(trace, ratio(1, 1), MILLISECOND_COSTS, max_local_prefill_tokens=0).figures
    assert figures["local_prefill_share"] == 1 / 3  # Only the last request finds the prefix there.


def test_prompts_that_a_calibration_found_to_cost_nothing_take_whole_chunks():
    result = simulate(STREAM_THEN_PROMPT, ratio(0, 1), CostModel(0, 0, 0, 0.01, 0, 0), itl_s=0.1)
    assert result.ttfts_s[1] < 0.04  # The step in progress, one for the prompt and one for a token.


def test_the_warning_of_long_prompts_ignores_the_pool_of_a_role_with_no_workers(trace):
    def is_warned(ratios):
        pools = ["--blocks", 1, "--decode-blocks", 2000]
        result = run("kvrelay", "simulate", trace, "--ratios", ratios, *pools)
        return "longer than a pool" in result.stderr

    assert (is_warned("0:2"), is_warned("0:2,1:1")) == (False, True)
