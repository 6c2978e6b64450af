"""Kubernetes' real API server and controllers, on loopback. `node.py` runs their pods."""

import json
import ssl
import subprocess
from contextlib import ExitStack

import httpx

from tests.support.programs import Program, wait_for
from tests.support.tools import free_port, helm, need_tool, self_signed


def need_control_plane():
    for name in ("etcd", "kube-apiserver", "kube-controller-manager", "kubectl", "helm"):
        need_tool(name)


class ControlPlane(ExitStack):
    """Entering starts etcd and the API server, with their files in `folder`."""

    def __init__(self, folder):
        super().__init__()
        self._folder = folder
        self._config = folder / "kubeconfig"

    def __enter__(self):
        need_control_plane()
        folder, port = self._folder, free_port()
        store, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        certificate, key = self_signed(folder)
        (folder / "tokens").write_text("token,admin,1,system:masters\n")
        etcd = [f"--listen-client-urls={store}", f"--advertise-client-urls={store}"]
        etcd += [f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"]
        etcd += [f"--initial-cluster=default={peer}", "--unsafe-no-fsync"]
        server = [f"--etcd-servers={store}", f"--secure-port={port}", "--token-auth-file=tokens"]
        server += ["--bind-address=127.0.0.1", "--advertise-address=127.0.0.1"]
        server += [f"--tls-cert-file={certificate}", f"--tls-private-key-file={key}"]
        server += [f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"]
        server += ["--service-account-issuer=test", "--service-cluster-ip-range=10.0.0.0/24"]
        server += ["--endpoint-reconciler-type=none"]
        url = f"https://127.0.0.1:{port}"
        self._write_config(url, certificate)
        with ExitStack() as starting:
            starting.enter_context(Program("etcd", *etcd, cwd=folder))
            api = starting.enter_context(Program("kube-apiserver", *server, cwd=folder))
            starting.callback(api.kill)  # An orderly shutdown takes a minute.
            wait_for(
                lambda: self.kubectl("get", "namespace", "default").returncode == 0,
                "the API server",
                interval_s=0.5,
            )
            self.push(starting.pop_all())
        client = httpx.Client(
            base_url=f"{url}/api/v1/namespaces/default",
            headers={"authorization": "Bearer token"},
            verify=ssl.create_default_context(cafile=certificate),
            trust_env=False,
            timeout=60,
        )
        self.http = self.enter_context(client)
        return self

    def start_controllers(self):
        """From now on, a Deployment gets its pods and its rolling updates."""
        options = ["--controllers=deployment,replicaset,serviceaccount", "--secure-port=0"]
        options += ["--leader-elect=false", f"--kubeconfig={self._config}"]
        self.enter_context(Program("kube-controller-manager", *options))

    def kubectl(self, *arguments, given=()):
        """`given` is a list of objects, for `-f -`."""
        command = ["kubectl", "--kubeconfig", self._config, "--cache-dir", self._folder, *arguments]
        listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": given})
        return subprocess.run(command, input=listed, capture_output=True, text=True, timeout=120)

    def helm(self, *arguments):
        result = helm("--kubeconfig", self._config, *arguments)
        assert result.returncode == 0, result.stderr

    def deployments(self):
        url = self.http.base_url.copy_with(path="/apis/apps/v1/namespaces/default/deployments")
        return {each["metadata"]["name"]: each for each in self.http.get(url).json()["items"]}

    def _write_config(self, url, certificate):
        cluster = {"server": url, "certificate-authority": str(certificate)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": "token"}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self._config.touch(0o600)
        self._config.write_text(json.dumps(config))
