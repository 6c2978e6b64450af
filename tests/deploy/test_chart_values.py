"""The chart encrypts unless it is told otherwise, and every value stays the text that it is."""

import base64
import json
import re

import pytest
import yaml
from cryptography import x509

from tests.support.tools import CHART, helm, render

KUBERAY = {"mode": "kuberay", "workers": {"flags": {"trusted-network": True}}}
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
        "router": {"flags": {"served-model-name": text, "allowed-origins": [text, "b"]}},
        "monitoring": {"serviceMonitor": True, "serverName": text},
    }
    objects = rendered(**values)
    [router] = router_of(objects)["containers"]
    assert router["image"] == f"{text}:{text}"
    assert {each["valueFrom"]["secretKeyRef"]["name"] for each in router["env"][1:]} == {text}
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
