"""The chart, on a real API server. No pod runs: its commands do, as local processes."""

import base64
import json
import os
import re
import ssl
import warnings
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

from kvrelay.cli.commands import serve
from kvrelay.common.config.flags import FlagParser, read_flags, resolve_model_argument
from kvrelay.common.config.settings import EngineSettings, WorkerSettings
from tests.deploy import generated_files
from tests.deploy.control_plane import ControlPlane
from tests.support.models import random_tokens
from tests.support.namespaces import (
    add_network,
    forward,
    in_namespaces,
    own_hosts_file,
    run_scenario,
)
from tests.support.pair import need_backend
from tests.support.programs import BIN, Api, Program, wait_for
from tests.support.tools import CHART, helm, render

GPU_NODE = ["--values", CHART.parent / "values-8-gpu.yaml"]
EVERY_OPTION = ["--values", Path(__file__).with_name("every_option.yaml")]
SERVER = "servers[0]=http://vllm:8000"
KUBERAY = "mode=kuberay,workers.flags.trusted-network=true"
RAY_CRDS = Path(os.environ.get("KVRELAY_KUBERAY_CRDS", "unset")) / "ray.io_rayjobs.yaml"


def any_fields(group, kind, version="v1"):
    """Stands in for a schema that we do not have. Names and labels are still checked."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    versions = [{"name": version, "served": True, "storage": True, "schema": schema}]
    names = {"kind": kind, "plural": f"{kind.lower()}s"}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{names['plural']}.{group}"},
        "spec": {"group": group, "names": names, "scope": "Namespaced", "versions": versions},
    }


@pytest.fixture(scope="module")
def control_plane(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("kubernetes")) as control_plane:
        kubectl = control_plane.kubectl
        kinds = [
            any_fields("monitoring.coreos.com", k) for k in ("ServiceMonitor", "PrometheusRule")
        ]
        kinds.append(any_fields("keda.sh", "ScaledObject", "v1alpha1"))
        if RAY_CRDS.exists():
            kubectl("create", "-f", RAY_CRDS).check_returncode()
        else:
            warnings.warn(
                "KVRELAY_KUBERAY_CRDS: of the RayJob, only its pods are checked", stacklevel=1
            )
            kinds.append(any_fields("ray.io", "RayJob"))
        kubectl("create", "-f", "-", given=kinds).check_returncode()
        kubectl("wait", "crd", "--all", "--for=condition=established").check_returncode()
        kubectl(
            "label", "namespace", "default", "pod-security.kubernetes.io/warn=restricted"
        ).check_returncode()
        yield control_plane


@pytest.fixture
def dry_run(control_plane):
    command = "create", "--dry-run=server", "-f", "-"
    return lambda objects: control_plane.kubectl(*command, given=objects)


def ray_pods(objects):
    """A RayJob's schema knows less of pods than the server does."""
    clusters = [each["spec"]["rayClusterSpec"] for each in objects if each["kind"] == "RayJob"]
    groups = [g for each in clusters for g in (each["headGroupSpec"], *each["workerGroupSpecs"])]
    pod = {"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"generateName": "ray-"}}
    return [{**pod, "template": group["template"]} for group in groups]


@pytest.mark.slow
@pytest.mark.parametrize(
    "values", [[], GPU_NODE, EVERY_OPTION], ids=["defaults", "8 GPUs", "every option"]
)
@pytest.mark.parametrize("mode", ["roles", "kuberay"])
def test_it_passes_lint_and_a_server_side_dry_run(dry_run, mode, values):
    values = [*values, "--set", KUBERAY if mode == "kuberay" else f"mode={mode}"]
    linted = helm("lint", "--strict", CHART, *values)
    assert linted.returncode == 0, linted.stdout
    objects = render(*values)
    pods = ray_pods(objects)
    assert len(pods) == (4 if mode == "kuberay" else 0)
    result = dry_run(objects + pods)
    assert result.returncode == 0, result.stderr
    # The restricted Pod Security level has nothing against it, but what RDMA needs.
    assert all("IPC_LOCK" in line for line in result.stderr.splitlines()), result.stderr
    assert bool(result.stderr) == (GPU_NODE[1] in values)


@pytest.mark.slow
def test_the_router_mode_passes_lint_and_a_server_side_dry_run(dry_run):
    values = [*EVERY_OPTION, "--set", f"mode=router,{SERVER},autoscaling.enabled=false"]
    linted = helm("lint", "--strict", CHART, *values)
    assert linted.returncode == 0, linted.stdout
    result = dry_run(render(*values, "--set", "secrets.workerApiKeySecret=vllm"))
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.slow
def test_the_server_would_refuse_a_broken_chart(dry_run):
    [job] = [each for each in render("--set", KUBERAY) if each["kind"] == "RayJob"]
    job["spec"]["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]["volums"] = []
    assert "volums" in dry_run([job] if RAY_CRDS.exists() else ray_pods([job])).stderr


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("decode.replica=2", "replica"),
        ("mode=ray", "roles"),
        ("mode=router", "List the URLs"),
        ("mode=router,servers[0]=vllm:8000", "servers"),
        (f"mode=router,{SERVER},autoscaling.enabled=true", "nothing to scale"),
        (f"{KUBERAY},{SERVER}", "takes no `servers`"),
        ("mode=kuberay", "set workers.flags.trusted-network=true"),
        (f"{KUBERAY},decode.flags.trusted-network=false", "unencrypted"),
        ("router.flags.api-key=k", "api-key"),
        ("router.flags.worker-api-key=k", "worker-api-key"),
        ("decode.gpus=2", "pp-size times tp-size is 1"),
        ("decode.maxSurge=0%", "maxSurge"),
        ("decode.podLabels.kvrelay/role=x", "labels that start with kvrelay/"),
        ("ingress.enabled=true,ingress.hosts[0].host=a.test", "Set ingress.tls"),
        ("ingress.enabled=true,ingress.allowPlaintext=true", "ingress.hosts is empty"),
        ("autoscaling.enabled=true", "autoscaling.prometheusUrl"),
        ("autoscaling.enabled=true,autoscaling.prometheusUrl=http://p", "serviceMonitor=true"),
        (f"{KUBERAY},autoscaling.enabled=true,autoscaling.decode.minReplicas=5", "at least that"),
        (f"{KUBERAY},rayVersion=2.51.1", "from 2.52.0 on"),
    ],
)
def test_wrong_values_are_refused(setting, message):
    result = helm("template", CHART, "--set", setting)
    assert (result.returncode, message in result.stderr) == (1, True), result.stderr


def test_the_plain_manifests_are_the_charts():
    texts = generated_files.MANIFESTS_FILE.read_text(), generated_files.manifests_text()
    kept, rendered = (list(filter(None, yaml.safe_load_all(text))) for text in texts)
    assert kept == rendered, f"run `{generated_files.COMMAND}`"


@pytest.mark.slow
def test_an_upgrade_leaves_the_number_of_pods_to_the_autoscaler(control_plane):
    def replicas():
        return control_plane.deployments()["scaled-kvrelay-decode"]["spec"]["replicas"]

    control_plane.helm("install", "scaled", CHART, "--set", "decode.replicas=3")
    on = (
        "autoscaling.enabled=true,autoscaling.prometheusUrl=http://p,monitoring.serviceMonitor=true"
    )
    control_plane.helm("upgrade", "scaled", CHART, "--reuse-values", "--set", on)
    assert replicas() == 3
    control_plane.kubectl("scale", "deployment/scaled-kvrelay-decode", "--replicas=4")
    control_plane.helm("upgrade", "scaled", CHART, "--reuse-values", "--set", "revision=other")
    assert replicas() == 4


def test_the_kuberay_mode_turns_rays_memory_monitor_off_in_every_pod():
    pods = ray_pods(render("--set", KUBERAY))
    off = {"name": "RAY_memory_monitor_refresh_ms", "value": "0"}
    assert [off in pod["template"]["spec"]["containers"][0]["env"] for pod in pods] == [True] * 4


def test_the_kuberay_modes_config_is_one_that_serve_takes(tmp_path):
    objects = render(*GPU_NODE, "--set", f"{KUBERAY},decode.flags.max-total-tokens=2000000")
    [text] = [o["data"]["kvrelay.yaml"] for o in objects if "kvrelay.yaml" in o.get("data", {})]
    (tmp_path / "c.yaml").write_text(text)
    serve.add_arguments(parser := FlagParser())
    resolve_model_argument(args := parser.parse_args(["--config", str(tmp_path / "c.yaml")]))
    decode = read_flags(args, EngineSettings, "decode")
    assert all(read_flags(args, WorkerSettings, r).trusted_network for r in ("prefill", "decode"))
    assert (args.prefill, args.routers, decode.tp_size, decode.max_total_tokens) == (
        4,
        2,
        2,
        2000000,
    )


def run_pods(model, folder, backend):
    """Does the kubelet's part: each pod gets a network, its environment and its probes."""
    objects, hosts, urls = (
        json.loads((folder / "objects.json").read_text()),
        own_hosts_file(folder),
        {},
    )
    secrets = {o["metadata"]["name"]: o["data"] for o in objects if o["kind"] == "Secret"}
    secret = secrets["kvrelay"]
    for name, content in secrets["kvrelay-generated-tls"].items():
        (folder / name).write_bytes(base64.b64decode(content))
    forward(True)
    with ExitStack() as stack:
        for n, workload in enumerate((o for o in objects if o["kind"] == "Deployment"), 1):
            [pod], ip = workload["spec"]["template"]["spec"]["containers"], f"10.77.{n}.2"
            env = {
                each["name"]: secret.get(each["valueFrom"].get("secretKeyRef", {}).get("key"), ip)
                for each in pod["env"]
                if each["name"] != "HF_TOKEN"
            }
            arguments = [
                re.sub(r"\$\((\w+)\)", lambda m, env=env: env[m[1]], a) for a in pod["args"]
            ]
            arguments = [a.replace("/etc/kvrelay/tls", str(folder)) for a in arguments]
            command = [*add_network(pod["name"], n), BIN / pod["command"][0], *arguments]
            program = stack.enter_context(Program(*command, env=env))
            ports = {port["name"]: port["containerPort"] for port in pod["ports"]}
            probes = [
                pod[f"{kind}Probe"]["httpGet"] for kind in ("startup", "readiness", "liveness")
            ]
            urls[program] = [
                (f"{probe.get('scheme', 'http')}://{ip}:{ports[probe['port']]}", probe["path"])
                for probe in probes
            ]
            labels = workload["spec"]["template"]["metadata"]["labels"].items()
            [service] = [
                o
                for o in objects
                if o["kind"] == "Service" and o["spec"]["selector"].items() <= labels
            ]
            hosts.write_text(f"{hosts.read_text()}{ip} {service['metadata']['name']}\n")
        for program in urls:
            program.wait_for_log("listening on")
        for url, path in (probe for probes in urls.values() for probe in probes):
            wait_for(lambda url=url, path=path: Api(url).http.get(path).is_success, path)
        trust = ssl.create_default_context(cafile=folder / "ca.crt")
        api = Api("https://kvrelay:8000", secret["api-key"], trust)
        prompt = random_tokens(300, backend)
        assert Api(api.url).post(prompt).status_code == 401
        model.assert_greedy(prompt, api.generate(prompt), 8)
        assert (api.total("decode-0", "received_tokens"), api.failovers()) == ({backend: 299}, 0)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["tcp", "mooncake", "nixl"])
def test_its_commands_serve_from_separate_network_namespaces(tiny, tmp_path, backend):
    need_backend(backend)
    flags = {"transfer-backend": backend, "max-total-tokens": 4096, "enable-fault-injection": False}
    values = {"model": str(tiny().folder), "workers": {"flags": flags}}
    (tmp_path / "values.yaml").write_text(json.dumps(values))
    (tmp_path / "objects.json").write_text(json.dumps(render("-f", tmp_path / "values.yaml")))
    in_namespaces(run_pods, tiny(), tmp_path, backend)


if __name__ == "__main__":
    run_scenario(globals())
