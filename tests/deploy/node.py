"""Stands in for a Kubernetes node: the scheduler, the kubelet, kube-proxy and the cluster's DNS.

Each pod is a local process in a network namespace of its own, with the pod's command, environment,
Secrets, probes, preStop hook and grace period. Use this module inside `in_namespaces`.
"""

import base64
import datetime
import os
import re
import subprocess
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import httpx

from tests.support.namespaces import add_network, forward, own_hosts_file
from tests.support.programs import BIN, Program

_TICK_S = 0.25
_PROXY_LAG_S = 2  # How long a Service goes on sending connections to a pod that it has dropped.
_HOSTS_BYTES = 4096


def installed_command(image, name):
    return [BIN / name]


class Pod:
    """One pod, from its start to its deletion. `run` has a thread of its own."""

    def __init__(self, manifest, number, node):
        self.name, self.labels = manifest["metadata"]["name"], manifest["metadata"]["labels"]
        self.ip = f"10.77.{number}.2"
        self.has_started = self.is_ready = False
        self.deleted = threading.Event()
        self.exit_code = None
        self._spec, self._node = manifest["spec"], node
        [self._container] = self._spec["containers"]
        self._enter_network = add_network(f"pod{number}", number)

    def run(self):
        environment = self._environment()
        arguments = [self._expand(each, environment) for each in self._container["args"]]
        for mount_path, folder in self._mount_secrets():
            arguments = [each.replace(mount_path, str(folder)) for each in arguments]
        command = self._node.command(self._container["image"], *self._container["command"])
        with Program(*self._enter_network, *command, *arguments, env=environment) as program:
            self._probe_until_deleted()
            deadline_s = time.monotonic() + self._spec["terminationGracePeriodSeconds"]
            if hook := self._container.get("lifecycle", {}).get("preStop"):
                subprocess.run(hook["exec"]["command"], check=True)
            program.process.terminate()
            self.exit_code = program.process.wait(deadline_s - time.monotonic())
            print(f"=== {self.name} at {self.ip}")
        self._node.http.delete(f"/pods/{self.name}", params={"gracePeriodSeconds": 0})

    def _probe_until_deleted(self):
        startup, readiness = self._container["startupProbe"], self._container["readinessProbe"]
        while not self._passes(startup):
            if self.deleted.wait(startup["periodSeconds"]):
                return
        self.has_started, failures = True, 0
        while not self.deleted.wait(readiness["periodSeconds"]):
            failures = 0 if self._passes(readiness) else failures + 1
            if failures == 0 or failures >= readiness["failureThreshold"]:
                self._report(is_ready=failures == 0)

    def _passes(self, probe):
        get = probe["httpGet"]
        [port] = [p["containerPort"] for p in self._container["ports"] if p["name"] == get["port"]]
        url = f"{get['scheme'].lower()}://{self.ip}:{port}{get['path']}"
        try:
            options = {"verify": False, "trust_env": False, "timeout": probe["timeoutSeconds"]}
            return httpx.get(url, **options).is_success
        except httpx.TransportError:
            return False

    def _report(self, *, is_ready):
        if is_ready == self.is_ready:
            return
        self.is_ready = is_ready
        print(time.strftime("%X"), self.name, "is ready" if is_ready else "is not ready")
        since = datetime.datetime.now(datetime.UTC) - self._node.backdate
        ready = {"type": "Ready", "status": str(is_ready), "lastTransitionTime": f"{since:%FT%TZ}"}
        self._node.http.patch(
            f"/pods/{self.name}/status",
            json={"status": {"phase": "Running", "conditions": [ready]}},
            headers={"content-type": "application/merge-patch+json"},
        ).raise_for_status()

    def _environment(self):
        environment = {}
        for each in self._container["env"]:
            source = each.get("valueFrom", {})
            if "fieldRef" in source:
                environment[each["name"]] = {"status.podIP": self.ip}[
                    source["fieldRef"]["fieldPath"]
                ]
            elif key := source.get("secretKeyRef"):
                secret = self._node.secret(key["name"])
                if key["key"] in secret or not key.get("optional"):
                    environment[each["name"]] = secret[key["key"]]
            else:
                environment[each["name"]] = each["value"]
        return environment

    @staticmethod
    def _expand(argument, environment):
        return re.sub(r"\$\$|\$\((\w+)\)", lambda m: environment[m[1]] if m[1] else "$", argument)

    def _mount_secrets(self):
        """Write each Secret volume to a folder. Yields the mount's path, and that folder."""
        secrets = {v["name"]: v["secret"] for v in self._spec["volumes"] if "secret" in v}
        for mount in self._container["volumeMounts"]:
            if volume := secrets.get(mount["name"]):
                (folder := self._node.folder / self.name / mount["name"]).mkdir(parents=True)
                for key, text in self._node.secret(volume["secretName"]).items():
                    (folder / key).write_text(text)
                yield mount["mountPath"], folder


class LaggingView:
    """Shows each value only once the value is `lag_s` old."""

    def __init__(self, lag_s):
        self.lag_s = lag_s
        self.value = {}
        self._pending = deque()

    def update(self, value):
        self._pending.append((time.monotonic(), value))
        while self._pending and self._pending[0][0] <= time.monotonic() - self.lag_s:
            self.value = self._pending.popleft()[1]


class Node:
    """Runs the pods of a `ControlPlane` while the `with` block lasts.

    `command(image, name)` gives the local command for a program of an image.
    """

    def __init__(self, control_plane, folder, num_gpus=0, command=installed_command):
        self.http, self.folder, self.command = control_plane.http, folder, command
        self.pods = {}
        self.dns, self.proxy = LaggingView(0), LaggingView(_PROXY_LAG_S)
        self.backdate = datetime.timedelta()  # Makes pods seem to have been ready for this long.
        self._num_gpus = num_gpus
        self._numbers = count(1)
        self._stopping = threading.Event()
        self._threads = ThreadPoolExecutor(64)
        self._tasks = []

    def __enter__(self):
        self._hosts = os.open(own_hosts_file(self.folder), os.O_WRONLY)
        forward(True)
        self._loop = self._threads.submit(self._run)
        self._tasks.append(self._loop)
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self._loop.exception()
        for pod in self.pods.values():
            pod.deleted.set()
        self._threads.shutdown()
        os.close(self._hosts)
        self.check()

    def check(self):
        """Raise any error of the node's threads, such as a pod that outlived its grace period."""
        for task in self._tasks:
            if task.done():
                task.result()

    def secret(self, name):
        data = self.http.get(f"/secrets/{name}").json()["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def _run(self):
        while not self._stopping.wait(_TICK_S):
            manifests = self.http.get("/pods").json()["items"]
            free_gpus = self._num_gpus - sum(_gpus(m) for m in manifests if "nodeName" in m["spec"])
            for manifest in manifests:
                name = manifest["metadata"]["name"]
                if name not in self.pods:
                    if _gpus(manifest) <= free_gpus and self._start(manifest):
                        free_gpus -= _gpus(manifest)
                elif "deletionTimestamp" in manifest["metadata"]:
                    if not self.pods[name].deleted.is_set():
                        print(time.strftime("%X"), name, "is deleted")
                    self.pods[name].deleted.set()
            self._publish_endpoints()

    def _start(self, manifest):
        name = manifest["metadata"]["name"]
        binding = {"metadata": {"name": name}, "target": {"kind": "Node", "name": "node"}}
        if not self.http.post(f"/pods/{name}/binding", json=binding).is_success:
            return False  # The pod was deleted while it was pending.
        self.pods[name] = Pod(manifest, next(self._numbers), self)
        self._tasks.append(self._threads.submit(self.pods[name].run))
        return True

    def _publish_endpoints(self):
        ready = [pod for pod in self.pods.values() if pod.is_ready and not pod.deleted.is_set()]
        endpoints = {
            service["metadata"]["name"]: [
                pod.ip for pod in ready if selector.items() <= pod.labels.items()
            ]
            for service in self.http.get("/services").json()["items"]
            if (selector := service["spec"].get("selector"))
        }
        self.proxy.update(endpoints)
        self.dns.update(endpoints)
        hosts = "".join(f"{ip} {name}\n" for name, ips in self.dns.value.items() for ip in ips)
        # One write of a fixed size, because truncating would show resolvers an empty file.
        os.pwrite(self._hosts, hosts.encode().ljust(_HOSTS_BYTES, b"\n"), 0)


def _gpus(manifest):
    limits = manifest["spec"]["containers"][0]["resources"].get("limits", {})
    return int(limits.get("nvidia.com/gpu", 0))
