"""The chart knows the programs' flags, refuses others, and gives each program its own."""

import pytest
import yaml

from kvrelay.common.config.flags import read_flags, resolve_model_argument
from kvrelay.common.config.settings import (
    AutoscaleSettings,
    EngineSettings,
    LatencyTargets,
    RouterSettings,
    WorkerSettings,
)
from tests.deploy import generated_files
from tests.support.tools import CHART, helm, render

KUBERAY = "mode=kuberay,workers.flags.trusted-network=true"
VALUES = """
secrets: {apiKeysSecret: teams}
storageCache: {existingClaim: pages}
router:
  flags: {ttft-target: 2, tool-call-parser: hermes, log-requests: "true"}
workers:
  flags: {itl-target: 0.05, quantization: q8_0, kv-cache-dtype: int8, kv-checksums: off}
prefill:
  flags: {speculative-algorithm: off, overlap-schedule: on, quantization: false}
"""


def test_the_charts_list_of_flags_is_the_programs():
    texts = generated_files.FLAGS_FILE.read_text(), generated_files.flags_text()
    kept, real = map(yaml.safe_load, texts)
    assert kept == real, f"run `{generated_files.COMMAND}`"


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("workers.flags.max-totl-tokens=9", "workers.flags.max-totl-tokens is not a flag of the"),
        ("prefill.flags.nonsense=false", "prefill.flags.nonsense is not a flag"),
        ("workers.flags.tensor-parallel-size=2", "vLLM's spelling: use tp-size"),
        ("router.flags.tp-size=2", "Put it in workers.flags"),
        ("decode.flags.policy=random", "Put it in router.flags"),
        ("workers.flags.decode-tp-size=2", "without the role in its name"),
        ("router.flags.autoscale=true", "Set autoscaling.enabled"),
        ("router.flags.cpus-per-rank=1", "use mode=kuberay"),
        (f"{KUBERAY},router.flags.nonsense=1", "router.flags.nonsense is not a flag"),
        (f"{KUBERAY},decode.flags.allow-insecure=true", "Put it in router.flags"),
        ("router.flags.log-requests=3", "must be true or false"),
        ("decode.flags.max-total-tokens=true", "is not a switch"),
        ("router.flags.ttft-target=1,decode.flags.ttft-target=2", "Give it once"),
    ],
)
def test_a_wrong_flag_fails_at_render_time(setting, message):
    result = helm("template", CHART, "--set", setting)
    assert (result.returncode, message in result.stderr) == (1, True), result.stderr


def parsed_by_the_programs(tmp_path, settings):
    """For each role, what its program makes of the chart's arguments or config file."""
    (tmp_path / "values.yaml").write_text(VALUES)
    parsed = {}
    for each in render("-f", tmp_path / "values.yaml", "--set", settings):
        if each["kind"] == "Deployment":
            [container] = each["spec"]["template"]["spec"]["containers"]
            program = "router" if container["name"] == "router" else "worker"
            parser = generated_files.parser_of(program)
            parsed[container["name"]] = parser.parse_args(container["args"])
        elif config := each.get("data", {}).get("kvrelay.yaml"):
            (path := tmp_path / "config.yaml").write_text(config)
            args = generated_files.parser_of("serve").parse_args(["--config", str(path)])
            resolve_model_argument(args)
            parsed = dict.fromkeys(["router", "prefill", "decode"], args)
    return parsed


@pytest.mark.parametrize("mode", ["mode=roles", KUBERAY])
def test_each_program_gets_its_flags(tmp_path, mode):
    parsed = parsed_by_the_programs(tmp_path, mode)
    targets = [read_flags(args, LatencyTargets) for args in parsed.values()]
    assert targets == [LatencyTargets(2, 0.05)] * 3
    router = read_flags(parsed["router"], RouterSettings)
    assert (router.tool_call_parser, router.log_requests) == ("hermes", True)
    assert router.api_keys_file == "/etc/kvrelay/api-keys/api-keys.yaml"
    decode = read_flags(parsed["decode"], EngineSettings, "decode")
    assert (decode.quantization, decode.kv_cache_dtype) == ("q8_0", "int8")
    assert decode.storage_cache == "/storage"
    # Helm reads the words on and off as booleans.
    prefill = read_flags(parsed["prefill"], EngineSettings, "prefill")
    assert (prefill.speculative_algorithm, prefill.overlap_schedule) == ("off", "on")
    assert read_flags(parsed["decode"], WorkerSettings, "decode").kv_checksums == "off"
    assert prefill.quantization is None


@pytest.mark.parametrize(
    "settings",
    [
        "autoscaling.enabled=true",
        "router.flags.autoscale=true,router.flags.min-workers=2,router.flags.max-workers=8",
    ],
)
def test_the_kuberay_mode_sets_the_flags_of_autoscaling(tmp_path, settings):
    args = parsed_by_the_programs(tmp_path, f"{KUBERAY},{settings}")["router"]
    assert read_flags(args, AutoscaleSettings) == AutoscaleSettings(True, 2, 8)
