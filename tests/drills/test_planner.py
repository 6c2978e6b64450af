import json
import shlex
from dataclasses import replace

import pytest

from kvrelay.common.config.settings import LatencyTargets
from kvrelay.common.errors import ConfigError
from kvrelay.common.model.config import ExpertsConfig
from kvrelay.common.model.weight_counts import active_weights, layer_weights
from kvrelay.drills.planner.estimates import estimate_costs, llama_8b
from kvrelay.drills.planner.search import SizeSearch
from kvrelay.drills.simulator.settings import SimulatedCluster, SimulationSettings
from kvrelay.drills.simulator.simulation import Simulation, Workload
from tests.support.programs import only_error, run
from tests.support.synthetic_traces import GPU_COSTS, unshared_trace
from tests.support.traces import chat_trace, lines_of


def settings(ttft_s, itl_s):
    return SimulationSettings(LatencyTargets(ttft_s, itl_s))


def plan(trace, ttft_s, itl_s, costs=GPU_COSTS, max_workers=64):
    return SizeSearch(Workload(trace), costs, settings(ttft_s, itl_s), 0.9).run(max_workers)


@pytest.mark.parametrize(
    ("load", "targets"),
    [
        ((12, 9000, 30), (1.5, 0.05)),
        ((20, 3000, 600), (1, 0.03)),
        pytest.param((8, 9000, 200), (1, 0.014), marks=pytest.mark.slow),
    ],
    ids=["long-prompts", "long-outputs", "tight-gaps"],
)
def test_no_roles_for_one_worker_fewer_meet_the_targets(load, targets):
    trace = unshared_trace(200, *load)
    chosen = plan(trace, *targets)

    def attainment(prefill, decode):
        cluster = SimulatedCluster("kv_aware", prefill, 800, decode, 800)
        simulation = Simulation(Workload(trace), cluster, GPU_COSTS, settings(*targets))
        return simulation.run().figures["attainment"]

    assert chosen.attainment == attainment(*chosen.size) >= 0.9
    fewer = chosen.size.total - 1
    assert max(attainment(prefill, fewer - prefill) for prefill in range(fewer)) < 0.9


def test_a_light_load_gets_one_colocated_worker():
    assert plan(unshared_trace(30, 0.5, 2000, 100), 2, 0.05).size == (0, 1)


@pytest.mark.parametrize(
    ("targets", "costs", "max_workers", "message"),
    [
        ((0.1, 1), GPU_COSTS, 64, r"100.0% miss --ttft-target, which must be above 0\.\d+ s"),
        ((9, 0.005), GPU_COSTS, 64, r"100.0% miss --itl-target, which must be above 0\.007"),
        ((9, 1), replace(GPU_COSTS, blocks=4), 64, "do not fit a worker's pool of 4 blocks"),
        ((1, 1), GPU_COSTS, 2, "no cluster of up to 2 workers .* Raise --max-workers"),
    ],
    ids=["ttft", "gap", "pool", "max-workers"],
)
def test_targets_that_no_size_meets_get_their_reason(targets, costs, max_workers, message):
    with pytest.raises(ConfigError, match=message):
        plan(unshared_trace(100, 30, 9000, 30), *targets, costs, max_workers)


def test_an_estimate_counts_the_published_weights_and_kv():
    model = llama_8b()
    assert active_weights(model) + 2 * 128256 * 4096 == pytest.approx(8.03e9, rel=1e-3)
    experts = ExpertsConfig(tuple(range(32)), 8, 2, 14336)
    mixtral = replace(model, vocab_size=32000, experts=experts)
    counts = sum(layer.total for layer in layer_weights(mixtral)), active_weights(mixtral)
    with_embeddings = [count + 2 * 32000 * 4096 for count in counts]
    assert with_embeddings == pytest.approx([46.7e9, 12.9e9], rel=3e-3)
    # 85% of 80 GB, less 16 GB of weights, at 128 KiB for each token.
    assert estimate_costs(model, "H100").blocks == pytest.approx(52e9 / 2**26, abs=3)
    with pytest.raises(ConfigError, match=r"93 GB of weights .* Raise --tp-size"):
        estimate_costs(mixtral, "H100")
    assert estimate_costs(mixtral, "H100", 4).step_s < estimate_costs(mixtral, "H100", 2).step_s


def test_the_command_gives_a_plan_a_plot_and_says_that_its_costs_are_estimates(tmp_path):
    (trace := tmp_path / "trace.jsonl").write_text(lines_of(chat_trace(num_chats=20, turns=4)))
    (folder := tmp_path / "my model").mkdir()
    shape = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    config = {"model_type": "llama", "vocab_size": 32000, "num_attention_heads": 32, **shape}
    (folder / "config.json").write_text(json.dumps(config))
    targets, plot = ["--ttft-target", "2", "--itl-target", "0.2"], tmp_path / "plan.png"
    estimate = ["--model", folder / "config.json", "--gpu", "l4"]
    result = run("kvrelay", "plan", trace, *targets, *estimate, "--plot", plot, "--json")
    assert (result.returncode, "the costs are estimates" in result.stderr) == (0, True)
    report = json.loads(result.stdout)
    assert (report["attainment"] >= 0.9, report["costs_are_estimates"]) == (True, True)
    size = ["--prefill", str(report["prefill"]), "--decode", str(report["decode"])]
    assert shlex.split(report["command"]) == ["kvrelay", "serve", str(folder), *size, *targets]
    assert plot.read_bytes().startswith(b"\x89PNG")

    (costs := tmp_path / "costs.json").write_text(json.dumps(report["costs"]))
    too_tight = ["--ttft-target", 2, "--itl-target", 0.001, "--costs", costs]
    assert "miss --itl-target" in only_error(run("kvrelay", "plan", trace, *too_tight))


@pytest.fixture
def trace_and_targets(tmp_path):
    (trace := tmp_path / "trace.jsonl").write_text(lines_of(chat_trace(num_chats=10, turns=3)))
    return trace, "--ttft-target", 2, "--itl-target", 0.1, "--json"


def test_simulate_repeats_a_plan_from_the_same_estimates(trace_and_targets):
    flags = *trace_and_targets, "--gpu", "A100", "--tp-size", 2
    report = json.loads(run("kvrelay", "plan", *flags).stdout)
    result = run("kvrelay", "simulate", *flags, "--ratios", "{prefill}:{decode}".format(**report))
    assert "the costs are estimates" in result.stderr
    assert json.loads(result.stdout).items() >= report["simulation"].items()


def test_the_command_to_run_has_the_pool_that_was_planned_for(trace_and_targets):
    report = json.loads(run("kvrelay", "plan", *trace_and_targets, "--blocks", 100).stdout)
    assert "--max-total-tokens 51200" in report["command"]


def test_requests_that_exceed_the_models_context_get_a_warning(trace_and_targets, tmp_path):
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 99}
    config = {"model_type": "llama", "num_attention_heads": 2, "max_position_embeddings": 16}
    (path := tmp_path / "config.json").write_text(json.dumps(config | shape))
    result = run("kvrelay", "plan", *trace_and_targets, "--model", path)
    assert "30 of 30 prompts are longer than the model's context of 16 tokens" in result.stderr


def test_a_calibration_with_no_device_or_pool_is_planned_with_what_is_assumed_for_them(
    trace_and_targets, tmp_path
):
    costs = {key: value for key, value in vars(GPU_COSTS).items() if key.endswith("_s")}
    (path := tmp_path / "costs.json").write_text(json.dumps(costs | {"format": 1}))
    result = run("kvrelay", "plan", *trace_and_targets, "--costs", path)
    assert (result.returncode, "a cuda worker with 2000 blocks" in result.stderr) == (0, True)
