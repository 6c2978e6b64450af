"""Real kvrelay processes, on ports that the system picks."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import httpx
import psutil

from kvrelay.common.net.rpc import CHANNEL_OPTIONS
from kvrelay.common.security.certificates import TLS_SERVER_NAME, certificates
from kvrelay.common.security.secret_file import machine_secret
from kvrelay.proto.worker_pb2 import FaultRequest, StateRequest
from kvrelay.proto.worker_pb2_grpc import WorkerStub

BIN = Path(sys.executable).parent
ROOT = Path(__file__).parents[2]


def wait_for(condition, what, timeout_s=120, interval_s=0.02):
    """Returns the first true result. The deadline only ends a test that would hang."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(interval_s)
    return result


def flags(**settings):
    named = {f"--{name.replace('_', '-')}": value for name, value in settings.items()}
    return [flag if value is True else f"{flag}={value}" for flag, value in named.items()]


def environment(**changes):
    """Without what is the user's own, or what a backend has set for the test's process."""
    own = re.compile("RAY_ADDRESS|UCX_NET_DEVICES|KVRELAY_.*(KEY|SECRET|MODEL)")
    return {**{k: v for k, v in os.environ.items() if not own.fullmatch(k)}, **changes}


def run(name, *arguments, **options):
    command = [BIN / name, *map(str, arguments)]
    options = {"env": environment(), "timeout": 120, "text": True, **options}
    return subprocess.run(command, capture_output=True, **options)


def only_error(result):
    """The one line with which a program failed."""
    assert result.returncode == 1, result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    [line] = [line for line in result.stderr.splitlines() if ": error: " in line]
    return line


def chunks_of(lines):
    return [json.loads(line[6:]) for line in lines if "{" in line]


def tokens_of(lines):
    choices = [choice for chunk in chunks_of(lines) for choice in chunk["choices"]]
    return [token for choice in choices for token in choice["token_ids"]]


def patched(module, patch):
    """The command of one of our programs, with `patch` run first."""
    return [sys.executable, "-P", "-c", f"{patch}\nfrom kvrelay.{module} import main\nmain()"]


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Program:
    def __init__(self, *command, env=None, cwd=ROOT):
        self._log = tempfile.NamedTemporaryFile("ab")  # noqa: SIM115
        self.process = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            env=environment(**(env or {})),
            cwd=cwd,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.send_signal(signal.SIGCONT)
        self.process.terminate()
        try:
            self.process.wait(60)
        finally:
            self.process.kill()
            print(self.log)  # pytest shows it if the test fails.
            self._log.close()

    @property
    def log(self):
        return Path(self._log.name).read_text(errors="replace")

    def wait_for_log(self, pattern):
        def found():
            ended = self.process.poll() is not None
            match = re.search(pattern, self.log)
            assert match or not ended, f"it ended without logging {pattern!r}:\n{self.log}"
            return match

        return wait_for(found, repr(pattern))

    @property
    def address(self):
        return self.wait_for_log(r"INFO listening on (\S+)\n")[1]

    def kill(self):
        self.process.kill()
        self.process.wait()


class Api:
    """A router, as its clients and operators see it."""

    def __init__(self, url, key=None, verify=False):
        self.url = url
        headers = {"authorization": f"Bearer {key}"} if key else {}
        options = {"timeout": 120, "trust_env": False, "verify": verify}
        self.http = httpx.Client(base_url=url, headers=headers, **options)

    def wait_until_ready(self):
        wait_for(lambda: self.http.get("/ready").status_code == 200, "/ready")
        return self

    def post(self, prompt, max_tokens=8, *, headers=None, **fields):
        body = self.body(prompt, max_tokens, **fields)
        return self.http.post("/v1/completions", json=body, headers=headers)

    def stream(self, prompt, max_tokens, *, headers=None, **fields):
        body = self.body(prompt, max_tokens, stream=True, **fields)
        return self.http.stream("POST", "/v1/completions", json=body, headers=headers)

    @staticmethod
    def body(prompt, max_tokens, **fields):
        usual = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
        return {"prompt": prompt, "max_tokens": max_tokens, **usual, **fields}

    def send_raw(self, body):
        """A connection with the request sent. Closing it is the client leaving."""
        data = json.dumps(body).encode()
        head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"
        head += b"Content-Length: %d\r\n\r\n" % len(data)
        connection = socket.create_connection((self.http.base_url.host, self.http.base_url.port))
        connection.sendall(head + data)
        return connection

    def generate(self, prompt, max_tokens=8, **fields):
        response = self.post(prompt, max_tokens, **fields)
        assert response.status_code == 200, response.text
        return response.json()["choices"][0]["token_ids"]

    def generate_together(self, prompts, max_tokens, **fields):
        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(lambda p: self.generate(p, max_tokens, **fields), prompts))

    def workers(self):
        return {worker["id"]: worker for worker in self.http.get("/cluster").json()["workers"]}

    def total(self, worker, name):
        return self.workers()[worker]["totals"][name]

    def failovers(self):
        return self.http.get("/cluster").json()["router"]["totals"]["failovers"]

    def wait_for_state(self, worker, state):
        wait_for(lambda: self.workers()[worker]["state"] == state, f"{worker} to be {state}")

    def overlaps(self, prompt, **fields):
        rows = self.http.post("/explain", json={"prompt": prompt, **fields}).json()["workers"]
        return {row["id"]: row["overlap_tokens"]["device"] for row in rows}

    def arm(self, worker, point, action, **fields):
        body = {"point": point, "action": action, "lifetime_s": 600, **fields}
        self.http.post(f"/workers/{worker}/faults", json=body).raise_for_status()

    def pace(self, worker, step_s):
        """Makes a tiny model's streams last."""
        self.arm(worker, "step", "delay", times=1 << 30, delay_s=step_s)

    def clear_faults(self, *workers):
        for worker in workers:
            self.http.delete(f"/workers/{worker}/faults").raise_for_status()

    def flush(self):
        self.assert_clean()
        self.http.post("/flush_cache").raise_for_status()

    def assert_clean(self):
        """Invariant 10 on every worker that is up, and no load in the router."""

        def idle():
            cluster = self.http.get("/cluster").json()
            workers = [w for w in cluster["workers"] if w["state"] == "ready"]
            left = cluster["router"]["requests"]
            for worker in cluster["workers"]:
                left += abs(worker["load"]["requests"]) + abs(worker["load"]["tokens"])
                left += worker["index"]["expected_pages"]
            for worker in workers:
                for pages in (worker["pages"], *worker["other_pages"].values()):
                    left += (lent := pages["held"] + pages["quarantined"])
                    assert pages["free"] + pages["cached"] + lent == pages["total"]
                left += (worker["hisparse"] or {}).get("held_device_pages", 0)
                left += worker["rooms"] + worker["running"] + worker["waiting"]
                left += worker["pending_writes"]
            return workers and not left

        wait_for(idle, "the workers to hold nothing", 30)


class Cluster(contextlib.ExitStack):
    """Role binaries. Leaving the `with` block ends them."""

    def __init__(self, model, **settings):
        super().__init__()
        self.model = model
        self._settings = {"device": "cpu", "max_total_tokens": 4096, "threads": 1, **settings}

    def worker(self, role, *, command=None, model=None, env=None, **settings):
        arguments = flags(**{"drain_timeout": 1, **self._settings, **settings})
        command = command or [BIN / f"kvrelay-{role}"]
        folder = (model or self.model).folder
        return self.enter_context(Program(*command, folder, *arguments, env=env))

    def route(self, prefills, decodes, *, command=None, **settings):
        arguments = flags(**{"port": 0, "drain_timeout": 1, **settings})
        for role, workers in (("--prefill", prefills), ("--decode", decodes)):
            arguments += [x for worker in workers for x in (role, worker.address)]
        self.router = self.enter_context(
            Program(*(command or [BIN / "kvrelay-router"]), self.model.folder, *arguments)
        )
        api = Api(self.router.address, settings.get("api_key"))
        self.callback(api.http.close)
        return api

    def split(self, **decode_settings):
        """One worker of each role, with every prefill sent to the prefill worker."""
        self.prefill = self.worker("prefill")
        self.decode = self.worker("decode", **{"max_local_prefill_tokens": 0, **decode_settings})
        return self.route([self.prefill], [self.decode]).wait_until_ready()


@contextlib.contextmanager
def served(model, *arguments, program=BIN / "kvrelay", **options):
    """`kvrelay serve`, once it is ready."""
    with Program(program, "serve", model, "--port", 0, *arguments, **options) as server:
        api = Api(server.wait_for_log(r"ready: .* is served at (\S+)/v1")[1])
        with api.http:
            yield server, api


def channel_to(worker):
    """To a role binary that was given no --cluster-secret."""
    credentials = grpc.ssl_channel_credentials(*certificates(machine_secret()))
    options = [*CHANNEL_OPTIONS, ("grpc.ssl_target_name_override", TLS_SERVER_NAME)]
    return grpc.secure_channel(worker.address, credentials, options)


def arm(worker, point, action, times=1, delay_s=0):
    with channel_to(worker) as channel:
        request = FaultRequest(point=point, action=action, times=times, delay_s=delay_s)
        WorkerStub(channel).ArmFault(request, timeout=30)


def state_of(worker):
    with channel_to(worker) as channel:
        return WorkerStub(channel).GetState(StateRequest(), timeout=30)
