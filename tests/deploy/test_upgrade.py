"""`helm upgrade` under load, with Kubernetes' own controllers and a DNS that lags by 30 s."""

import datetime
import json
import shutil
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import httpx
import pytest

from kvrelay.router.workers import discovery
from tests.deploy.control_plane import ControlPlane, need_control_plane
from tests.deploy.node import Node, installed_command
from tests.support.models import Model, random_tokens
from tests.support.namespaces import in_namespaces, run_scenario
from tests.support.programs import Api, patched, tokens_of, wait_for
from tests.support.tools import CHART, render

DNS_LAG_S = 30
OUTPUT_TOKENS = 100
REQUEST_INTERVAL_S = 0.5
PROMPTS = [random_tokens(length, length) for length in (5, 120, 300)]
MODULES = {
    "kvrelay-router": "cli.router",
    "kvrelay-prefill": "prefill.main",
    "kvrelay-decode": "decode.main",
}
NEXT_PROTOCOL = "from kvrelay.transfer import pairing\npairing.PROTOCOL_VERSION += 1"


def command_in_image(image, name):
    """The image with the tag `next` stands for a release that speaks another protocol version."""
    if image.endswith(":next"):
        return patched(MODULES[name], NEXT_PROTOCOL)
    return installed_command(image, name)


class Clients:
    """Streams requests through the routers' Service, each on a new connection, with no retry.

    Requests start at a fixed rate. Clients that waited for their replies would sit out an outage.
    """

    def __init__(self, node):
        self.outputs = []  # Each is a prompt's index, and the tokens.
        self.failures = []
        self._node = node
        self._key = node.secret("kvrelay")["api-key"]
        self._trust = ssl.create_default_context(
            cadata=node.secret("kvrelay-generated-tls")["ca.crt"]
        )
        self._trust.check_hostname = False  # The clients do kube-proxy's part, and call pods.
        self._stopping = threading.Event()

    def __enter__(self):
        self._threads = ThreadPoolExecutor(256)
        self._sender = self._threads.submit(self._send_until_stopped)
        return self

    def __exit__(self, *_):
        self._stopping.set()
        with self._threads:
            self._sender.result()

    def _send_until_stopped(self):
        requests = []
        while not self._stopping.wait(REQUEST_INTERVAL_S):
            requests.append(self._threads.submit(self._send, len(requests)))
        for request in requests:
            request.result()

    def _send(self, number):
        if not (routers := self._node.proxy.value["kvrelay"]):
            self.failures.append("the Service has no ready router")
            return
        api = Api(f"https://{routers[number % len(routers)]}:8000", self._key, self._trust)
        index = number % len(PROMPTS)
        try:
            with api.http, api.stream(PROMPTS[index], OUTPUT_TOKENS) as response:
                lines = list(response.iter_lines())
        except httpx.TransportError as error:
            lines = [repr(error)]
        if "data: [DONE]" in lines and not any('"error"' in line for line in lines):
            self.outputs.append((index, tuple(tokens_of(lines))))
        else:
            self.failures.append(" ".join(lines[-4:]))


def has_rolled_out(control_plane, node):
    node.check()
    deployments = control_plane.deployments().values()
    wanted = sum(each["spec"]["replicas"] for each in deployments)
    return len(node.http.get("/pods").json()["items"]) == wanted and all(
        each["status"].get("observedGeneration") == each["metadata"]["generation"]
        and each["status"].get("updatedReplicas", 0) == each["spec"]["replicas"]
        and each["status"].get("availableReplicas", 0) == each["spec"]["replicas"]
        for each in deployments
    )


@dataclass
class Operator:
    """Follows the procedures of docs/deploying.md."""

    control_plane: ControlPlane
    node: Node
    chart: str
    clients: Clients

    def upgrade(self, changes):
        self._set(changes)
        self._wait_for_rollout()

    def upgrade_routers_first(self, changes):
        workers, old_pods = (
            ("deployment/kvrelay-prefill", "deployment/kvrelay-decode"),
            {*self.node.pods},
        )

        def new_pods():
            return [pod for name, pod in list(self.node.pods.items()) if name not in old_pods]

        self.control_plane.kubectl("rollout", "pause", *workers).check_returncode()
        self._set(changes)
        wait_for(lambda: sum(pod.has_started for pod in new_pods()) >= 2, "the new routers")
        assert [(p.labels["kvrelay/role"], p.is_ready) for p in new_pods()] == [
            ("router", False)
        ] * 2
        self.control_plane.kubectl("rollout", "resume", *workers).check_returncode()
        self._wait_for_rollout()

    def upgrade_on_prefills_gpu(self, changes):
        self.upgrade(f"{changes},prefill.replicas=0")
        self.upgrade("prefill.replicas=1")

    def _set(self, changes):
        options = "--reset-then-reuse-values", "--set", changes
        self.control_plane.helm("upgrade", "kvrelay", self.chart, *options)

    def _wait_for_rollout(self):
        def is_over():
            return self.clients.failures or has_rolled_out(self.control_plane, self.node)

        wait_for(is_over, "the upgrade", 600, 1)


def upgrade_under_load(model, folder, chart, num_gpus, procedure, changes):
    """Install, upgrade while clients send requests, and write what they got to result.json."""
    with (
        ControlPlane(folder) as control_plane,
        Node(control_plane, folder, int(num_gpus), command_in_image) as node,
    ):
        control_plane.start_controllers()
        node.backdate = datetime.timedelta(hours=1)
        control_plane.helm("install", "kvrelay", chart, "-f", folder / "values.json")
        wait_for(lambda: has_rolled_out(control_plane, node), "the first pods", interval_s=1)
        wait_for(lambda: node.proxy.value["kvrelay"], "the Service")
        node.backdate, node.dns.lag_s = datetime.timedelta(), DNS_LAG_S
        old_pods = list(node.pods.values())
        with Clients(node) as clients:
            wait_for(lambda: clients.outputs or clients.failures, "a first reply")
            getattr(Operator(control_plane, node, chart, clients), procedure)(changes)
            num_replies = len(clients.outputs)
            wait_for(lambda: clients.failures or len(clients.outputs) > num_replies + 6, "replies")
        result = {
            "failures": clients.failures,
            "outputs": list(set(clients.outputs)),
            "last_output": clients.outputs[-1],
            "old_exit_codes": [pod.exit_code for pod in old_pods],
        }
        print(len(clients.outputs), "requests were answered")
    (folder / "result.json").write_text(json.dumps(result))


@pytest.fixture
def upgrade(tiny, tmp_path):
    """Upgrades from the weights `tiny()` to `tiny(seed=1)`. Each worker pod asks for one GPU."""

    def upgrade(*, tag="0.1.0", num_gpus=4, num_decodes=1, chart=CHART, procedure="upgrade"):
        need_control_plane()
        values = {
            "model": str(tiny().folder),
            "router": {"flags": {"hang-timeout": 30}},  # A crowded machine is no hang.
            "workers": {"flags": {"device": "cpu", "threads": 1, "max-total-tokens": 4096}},
            "prefill": {"gpus": 1, **({"maxSurge": 0} if num_gpus <= 1 + num_decodes else {})},
            "decode": {"gpus": 1, "replicas": num_decodes},
        }
        (tmp_path / "values.json").write_text(json.dumps(values))
        changes = f"model={tiny(seed=1).folder},image.tag={tag}"
        in_namespaces(upgrade_under_load, tiny(), tmp_path, chart, num_gpus, procedure, changes)
        return json.loads((tmp_path / "result.json").read_text())

    return upgrade


def is_greedy(model: Model, index, tokens):
    try:
        model.assert_greedy(PROMPTS[index], tokens, OUTPUT_TOKENS)
    except AssertionError:
        return False
    return True


@pytest.mark.slow
@pytest.mark.timeout(1000)
@pytest.mark.parametrize(
    "scenario",
    [
        pytest.param({}, id="weights"),
        pytest.param({"tag": "next"}, id="protocol"),
        pytest.param({"tag": "next", "procedure": "upgrade_routers_first"}, id="routers-first"),
        pytest.param({"tag": "next", "num_gpus": 3, "num_decodes": 2}, id="no-spare-gpu"),
        pytest.param({"num_gpus": 2, "procedure": "upgrade_on_prefills_gpu"}, id="two-gpus"),
    ],
)
def test_a_rolling_upgrade_drops_no_request(upgrade, tiny, scenario):
    result = upgrade(**scenario)
    assert result["failures"] == []
    assert set(result["old_exit_codes"]) == {0}
    old, new = tiny(), tiny(seed=1)
    makers = {(is_greedy(old, *each), is_greedy(new, *each)) for each in result["outputs"]}
    assert makers == {(True, False), (False, True)}
    assert is_greedy(new, *result["last_output"])


@pytest.mark.slow
@pytest.mark.timeout(1000)
@pytest.mark.parametrize(
    "strategy",
    ["{}", "{rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}"],
    ids=["default-strategy", "old-pod-first"],
)
def test_requests_are_dropped_without_the_charts_overlap(upgrade, tmp_path, strategy):
    chart = shutil.copytree(CHART, tmp_path / "chart")
    workers = chart / "templates/workers.yaml"
    rolling_update = '{{- include "kvrelay.rollingUpdate" $of | nindent 2 }}'
    workers.write_text(workers.read_text().replace(rolling_update, f"strategy: {strategy}"))
    assert "the Service has no ready router" in upgrade(chart=chart)["failures"]


def deployments(*arguments):
    objects = render(*arguments)
    return {o["metadata"]["name"][8:]: o["spec"] for o in objects if o["kind"] == "Deployment"}


@pytest.mark.parametrize(
    ("settings", "dns_cache_s"),
    [
        ("decode.gpus=1", DNS_LAG_S),
        ("upgrade.dnsCacheSeconds=3600,upgrade.routerSwapSeconds=20,startupSeconds=5", 3600),
        ("upgrade=null", DNS_LAG_S),
    ],
)
def test_an_old_worker_outlasts_the_dns_cache_and_the_old_routers(settings, dns_cache_s):
    specs = deployments("--set", settings)
    assert specs["router"]["strategy"]["rollingUpdate"] == {"maxSurge": "100%", "maxUnavailable": 0}
    [router] = specs["router"]["template"]["spec"]["containers"]
    last_request_to_an_old_router_s = (
        dns_cache_s
        + discovery._LOOKUP_INTERVAL_S
        + discovery._LOOKUP_TIMEOUT_S
        + router["readinessProbe"]["periodSeconds"]
        + specs["router"].get("minReadySeconds", 0)
        + int(router["lifecycle"]["preStop"]["exec"]["command"][1])
    )
    for role in ("prefill", "decode"):
        spec = specs[role]
        assert spec["progressDeadlineSeconds"] > spec["minReadySeconds"]
        assert spec["minReadySeconds"] > last_request_to_an_old_router_s


@pytest.mark.parametrize(
    ("settings", "surge", "unavailable"),
    [
        ("decode.gpus=1", 1, 0),
        ("decode.replicas=8", 1, 0),
        ("decode.gpus=1,decode.replicas=2", 0, 1),
        ("decode.gpus=1,decode.replicas=2,decode.maxSurge=50%", "50%", 0),
        ("decode.maxSurge=0", 0, 1),
    ],
)
def test_a_roles_only_pod_is_stopped_first_only_on_request(settings, surge, unavailable):
    strategy = deployments("--set", settings)["decode"]["strategy"]
    assert strategy["rollingUpdate"] == {"maxSurge": surge, "maxUnavailable": unavailable}


if __name__ == "__main__":
    run_scenario(globals())
