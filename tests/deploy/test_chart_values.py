"""The chart encrypts unless it is told otherwise, and every value stays the text that it is."""

import base64
import json
import re
import shutil
from pathlib import Path

import pytest
import yaml
from cryptography import x509

from tests.support.tools import CHART, helm, render

KUBERAY = {"mode": "kuberay", "workers": {"flags": {"trusted-network": True}}}
EVERY_OPTION = yaml.safe_load(Path(__file__).with_name("every_option.yaml").read_text())
RELEASED = Path(__file__).with_name("release_2a77580")
ODD_TEXTS = ["2024", "true", 'x"\nhostPID: true #', "a, b}", "$(KVRELAY_API_KEY) $$ $", "a\x85b"]


@pytest.fixture
def rendered(tmp_path):
    def rendered(**values):
        (path := tmp_path / "values.yaml").write_text(yaml.safe_dump(values))
        return {(o["kind"], o["metadata"]["name"]): o for o in render("-f", path)}

    return rendered


def router_of(objects):
    return objects["Deployment", "kvrelay-router"]["spec"]["template"]["spec"]


def as_kubernetes_expands(argument):
    return re.sub(r"\$\$|\$\(\w+\)", lambda m: "$" if m[0] == "$$" else "a secret", argument)


def test_a_load_balancer_gets_tls_with_a_certificate_for_its_names(rendered):
    names = {"tlsNames": ["llm.test", "192.0.2.7"]}
    objects = rendered(service={"type": "LoadBalancer"}, secrets=names)
    pod = router_of(objects)
    assert "--allow-plaintext" not in pod["containers"][0]["args"]
    [name] = [volume["secret"]["secretName"] for volume in pod["volumes"] if "secret" in volume]
    own, authority = (
        x509.load_pem_x509_certificate(base64.b64decode(objects["Secret", name]["data"][file]))
        for file in ("tls.crt", "ca.crt")
    )
    own.verify_directly_issued_by(authority)
    covered = own.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    assert {str(each.value) for each in covered} >= {"kvrelay.default.svc", *names["tlsNames"]}


def test_plain_http_is_for_the_operator_to_ask_for(rendered):
    objects = rendered(router={"flags": {"allow-plaintext": True}})
    [router] = router_of(objects)["containers"]
    assert [a for a in router["args"] if "ssl" in a or "plain" in a] == ["--allow-plaintext"]
    assert router["readinessProbe"]["httpGet"]["scheme"] == "HTTP"
    assert [name for kind, name in objects if kind == "Secret"] == ["kvrelay"]


@pytest.mark.parametrize("text", ODD_TEXTS)
def test_a_value_reaches_the_pod_as_it_was_written(rendered, text):
    values = {
        "model": text,
        "revision": text,
        "image": {"repository": text, "tag": text},
        "secrets": {"existingSecret": text, "tlsSecret": text},
        "router": {
            "flags": {"served-model-name": text, "allowed-origins": [text, "b"]},
            "extraEnv": [{"name": "OWN", "value": text}],
            "podAnnotations": {"own": text},
            "priorityClassName": text,
        },
        "monitoring": {"serviceMonitor": True, "serverName": text},
    }
    objects = rendered(**values)
    [router] = router_of(objects)["containers"]
    assert router["image"] == f"{text}:{text}"
    assert {each["valueFrom"]["secretKeyRef"]["name"] for each in router["env"][1:-1]} == {text}
    template = objects["Deployment", "kvrelay-router"]["spec"]["template"]
    assert template["metadata"]["annotations"] == {"own": text}
    assert (router["env"][-1]["value"], template["spec"]["priorityClassName"]) == (text, text)
    flags = [f"--{name}={text}" for name in ("revision", "served-model-name", "allowed-origins")]
    assert set(map(as_kubernetes_expands, router["args"])) >= {text, *flags, "--allowed-origins=b"}
    [scrape] = objects["ServiceMonitor", "kvrelay"]["spec"]["endpoints"]
    assert scrape["authorization"]["credentials"]["name"] == text

    objects = rendered(**KUBERAY, **values)
    config = yaml.safe_load(objects["ConfigMap", "kvrelay"]["data"]["kvrelay.yaml"])
    assert (config["model"], config["allowed-origins"]) == (text, [text, "b"])


def test_a_model_cannot_be_a_flag():
    result = helm("template", CHART, "--set-json", f"model={json.dumps('--allow-insecure')}")
    assert (result.returncode, "model" in result.stderr) == (1, True)


def test_the_kuberay_mode_turns_on_rays_token(rendered):
    objects = rendered(**KUBERAY, secrets={"tlsSecret": "tls"})
    assert objects["RayJob", "kvrelay"]["spec"]["rayClusterSpec"]["authOptions"]["mode"] == "token"


def pod_templates(objects):
    """Each role's pod template, in either mode."""
    if job := objects.get(("RayJob", "kvrelay")):
        cluster = job["spec"]["rayClusterSpec"]
        owners = [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]
    else:
        owners = [each["spec"] for (kind, _), each in objects.items() if kind == "Deployment"]
    return {o["template"]["metadata"]["labels"]["kvrelay/role"]: o["template"] for o in owners}


def secret_or_claim_at(pod, path):
    """The name of the Secret or claim that a pod mounts whole at `path`, if any."""
    for mount in pod["containers"][0]["volumeMounts"]:
        if mount["mountPath"] == path and "subPath" not in mount:
            [volume] = [each for each in pod["volumes"] if each["name"] == mount["name"]]
            source = volume.get("secret") or volume["persistentVolumeClaim"]
            return source.get("secretName") or source["claimName"]
    return None


@pytest.mark.parametrize("mode", [{}, KUBERAY], ids=["roles", "kuberay"])
def test_each_pod_takes_its_roles_options(rendered, mode):
    objects = rendered(**EVERY_OPTION, **mode)
    templates = pod_templates(objects)
    assert len(templates) == (4 if mode else 3)
    for role, template in templates.items():
        own, metadata, pod = EVERY_OPTION[role], template["metadata"], template["spec"]
        [container] = pod["containers"]
        assert metadata["labels"].items() >= own["podLabels"].items()
        assert metadata["annotations"] == own["podAnnotations"]
        assert (pod["affinity"], pod["priorityClassName"]) == (own["affinity"], role)
        [spread] = pod["topologySpreadConstraints"]
        assert spread.pop("labelSelector")["matchLabels"]["kvrelay/role"] == role
        assert [spread] == own["topologySpreadConstraints"]
        assert [v for v in container["env"] if v["name"] == "HF_TOKEN"] == own["extraEnv"]
        assert secret_or_claim_at(pod, "/certificates") == "company-ca"
        assert pod["serviceAccountName"] == "kvrelay"
        assert pod["automountServiceAccountToken"] == (role == "head")
        has_keys = secret_or_claim_at(pod, "/etc/kvrelay/api-keys") == "teams"
        assert has_keys == (role in ("router", "head"))
        assert (secret_or_claim_at(pod, "/storage") == "pages") == (role != "router")
    assert objects["ServiceAccount", "kvrelay"]["metadata"]["annotations"] == {"cloud": "reader"}


@pytest.mark.parametrize("mode", ["router", "roles"])
def test_the_routers_get_the_servers_and_their_key(rendered, mode):
    url = "http://vllm.llm.svc:8000?kv_events=tcp://*:5557&replay=tcp://*:5558"
    objects = rendered(mode=mode, servers=[url], secrets={"workerApiKeySecret": "vllm"})
    arguments = router_of(objects)["containers"][0]["args"]
    workers = [each for each in arguments if each.startswith(("--prefill=", "--decode="))]
    own = ["--prefill=kvrelay-prefill:9000", "--decode=kvrelay-decode:9000"] * (mode == "roles")
    assert workers == [*own, f"--decode={url}"]
    assert "--worker-api-key-file=/etc/kvrelay/worker-api-key/key" in arguments
    assert any(name.endswith(("-prefill", "-decode")) for _, name in objects) == (mode == "roles")
    for role, template in pod_templates(objects).items():
        secret = secret_or_claim_at(template["spec"], "/etc/kvrelay/worker-api-key")
        assert secret == ("vllm" if role == "router" else None)


def test_the_ingress_leads_to_the_routers_port_in_the_routers_scheme(rendered):
    objects = rendered(**EVERY_OPTION)
    ingress = objects["Ingress", "kvrelay"]
    annotations = ingress["metadata"]["annotations"]
    assert annotations["nginx.ingress.kubernetes.io/backend-protocol"] == "HTTPS"
    assert annotations["nginx.ingress.kubernetes.io/proxy-read-timeout"] == "600"
    paths = {rule["host"]: rule["http"]["paths"][0] for rule in ingress["spec"]["rules"]}
    assert {host: each["path"] for host, each in paths.items()} == {"a.test": "/v1", "b.test": "/"}
    backend = paths["a.test"]["backend"]["service"]
    [port] = objects["Service", backend["name"]]["spec"]["ports"]
    assert port["name"] == backend["port"]["name"]


def test_the_autoscaler_owns_the_number_of_pods_of_each_role_in_use(rendered):
    objects = rendered(**{**EVERY_OPTION, "prefill": {"replicas": 0}})
    [scaler] = [each["spec"] for (kind, _), each in objects.items() if kind == "ScaledObject"]
    assert (scaler["minReplicaCount"], scaler["maxReplicaCount"]) == (2, 6)
    assert "replicas" not in objects["Deployment", scaler["scaleTargetRef"]["name"]]["spec"]
    assert objects["Deployment", "kvrelay-prefill"]["spec"]["replicas"] == 0


def test_in_the_kuberay_mode_rays_autoscaler_has_the_same_bounds_as_kvrelay(rendered):
    objects = rendered(**EVERY_OPTION, **KUBERAY)
    config = yaml.safe_load(objects["ConfigMap", "kvrelay"]["data"]["kvrelay.yaml"])
    assert (config["autoscale"], config["min-workers"], config["max-workers"]) == (True, 3, 10)
    cluster = objects["RayJob", "kvrelay"]["spec"]["rayClusterSpec"]
    assert cluster["enableInTreeAutoscaling"]
    groups = {
        group["groupName"]: (group["minReplicas"], group["replicas"], group["maxReplicas"])
        for group in cluster["workerGroupSpecs"]
    }
    assert groups == {"router": (2, 2, 2), "prefill": (1, 1, 4), "decode": (2, 2, 6)}
    assert (config["prefill"], config["decode"]) == (1, 2)
    assert "ScaledObject" not in {kind for kind, _ in objects}


def test_kuberays_operator_reaches_ray_however_it_was_installed(rendered):
    rules = rendered(**KUBERAY)["NetworkPolicy", "kvrelay"]["spec"]["ingress"]
    [peers] = [rule["from"] for rule in rules if rule.get("ports") == [{"port": 8265}]]

    def is_let_in(**labels):
        labels = {f"app.kubernetes.io/{name}": value for name, value in labels.items()}
        return any(peer["podSelector"]["matchLabels"].items() <= labels.items() for peer in peers)

    assert is_let_in(name="kuberay-operator", component="kuberay-operator")
    assert is_let_in(name="kuberay", component="kuberay-operator")
    assert not is_let_in(name="kuberay")  # KubeRay gives this label to the pods of every Ray.


@pytest.mark.parametrize("mode", ["mode=roles", "mode=kuberay,workers.flags.trusted-network=true"])
def test_released_values_work_even_with_reuse_values(tmp_path, mode):
    """`helm upgrade --reuse-values` renders a new chart with the old chart's defaults."""
    arguments = "-f", RELEASED / "values-8-gpu.yaml", "--set", mode
    chart = shutil.copytree(CHART, tmp_path / "kvrelay")
    shutil.copy(RELEASED / "values.yaml", chart)
    reused = helm("template", "kvrelay", chart, *arguments)
    assert reused.returncode == 0, reused.stderr
    objects = render("-f", RELEASED / "values.yaml", *arguments)
    assert list(filter(None, yaml.safe_load_all(reused.stdout))) == objects
    for each in objects:  # That node has no GPU for an extra pod.
        if each["kind"] == "Deployment" and each["metadata"]["name"] != "kvrelay-router":
            assert each["spec"]["strategy"]["rollingUpdate"]["maxSurge"] == 0
