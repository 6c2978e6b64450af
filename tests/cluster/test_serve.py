"""`kvrelay serve`, with a real Ray."""

import ipaddress
import os
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import openai
import psutil
import pytest

from kvrelay.cluster.ray_setup.temporary_home import temporary_home
from tests.support.models import SMOLLM, random_tokens
from tests.support.needs import need_namespaces, need_program
from tests.support.programs import BIN, Program, is_running, only_error, run, served, wait_for


def family_of(server):
    return psutil.Process(server.process.pid).children(recursive=True)


def assert_all_end(processes):
    wait_for(lambda: not any(map(is_running, processes)), "every process to end", 30)


@pytest.mark.usefixtures("smollm")
def test_the_real_model_answers_the_openai_client_and_ctrl_c_drains():
    with served(SMOLLM) as (server, api):
        client = openai.OpenAI(base_url=f"{api.url}/v1", api_key="none", max_retries=0)
        messages = [{"role": "user", "content": "What is the capital of France? Answer briefly."}]
        raw = client.chat.completions.with_raw_response.create(
            model=SMOLLM, messages=messages, temperature=0
        )
        assert "Paris" in raw.parse().choices[0].message.content
        assert raw.parse().choices[0].finish_reason == "stop"
        assert raw.headers["x-kvrelay-prefill-worker"] == "prefill-0"
        assert re.search(r"with the \w+ kernels", server.log)

        family = family_of(server)
        actors = {pid for worker in api.workers().values() for pid in worker["pids"]}
        assert len(actors & {p.pid for p in family if "RankActor" in p.cmdline()[0]}) == 2
        for process in [psutil.Process(server.process.pid), *family]:
            for listening in (c for c in process.net_connections() if c.status == "LISTEN"):
                assert is_loopback(listening.laddr.ip), (process.cmdline(), listening)

        home = Path(psutil.Process(min(actors)).environ()["HOME"])
        with api.stream([1, 2, 3], 100) as response:
            os.killpg(server.process.pid, signal.SIGINT)  # As the terminal does.
            assert sum("token_ids" in line for line in response.iter_lines()) == 100
        assert server.process.wait(60) == 0
        assert not any(map(is_running, family))
        assert not home.exists()
        assert "Traceback" not in server.log


@pytest.fixture
def default_sighup():
    """Under `nohup` a child would inherit an ignored SIGHUP, and the server rightly keeps that."""
    inherited = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, inherited)


@pytest.mark.slow
@pytest.mark.usefixtures("default_sighup")
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP], ids=lambda number: number.name)
def test_a_signal_to_the_whole_group_leaves_ray_running_for_the_drain(tiny, number):
    model = tiny(max_position_embeddings=60_000)
    with served(model.folder, "--prefill", 0, "--drain-timeout", 300) as (server, api):
        family = family_of(server)
        assert (
            psutil.Process(api.workers()["decode-0"]["pids"][0]).nice() == psutil.Process().nice()
        )
        ray = [process for process in family if process.name() in ("raylet", "gcs_server")]
        with api.stream([1], 50_000) as response:
            os.killpg(server.process.pid, number)
            lines = response.iter_lines()
            assert sum("token_ids" in line for line in islice(lines, 8000)) == 4000
            assert [is_running(process) for process in ray] == [True, True]
            server.process.send_signal(number)  # A second signal ends the drain.
            assert "the router is shutting down" in list(lines)[-4]
        assert server.process.wait(60) == 0
        assert not any(map(is_running, family))
        assert "Traceback" not in server.log


@pytest.mark.slow
def test_actors_restart_scale_and_leave_and_a_killed_server_leaves_no_worker(tiny):
    flags = ["--max-total-tokens", 1024, "--decode-max-total-tokens", 512]
    with served(tiny().folder, *flags) as (server, api):
        workers = api.workers()
        assert [workers[w]["pages"]["total"] for w in ("prefill-0", "decode-0")] == [64, 32]
        os.kill(workers["prefill-0"]["pids"][0], signal.SIGKILL)
        prompt = random_tokens(300, 0)
        tiny().assert_greedy(prompt, api.generate(prompt), 8)
        os.kill(workers["decode-0"]["pids"][0], signal.SIGKILL)
        tiny().assert_greedy(prompt, api.generate(prompt), 8)  # It waits for the restart.
        wait_for(lambda: [w["restarts"] for w in api.workers().values()] == [1, 1], "the restarts")
        assert [w["address"] for w in api.workers().values()] == [
            w["address"] for w in workers.values()
        ]

        leaving = psutil.Process(api.workers()["prefill-0"]["pids"][0])
        scaled = run("kvrelay", "scale", "--url", api.url, "--prefill", 0, "--decode", 2)
        assert scaled.stdout == "0 prefill and 2 decode workers\n"
        assert_all_end([leaving])
        served_by = {api.post([n]).headers["x-kvrelay-decode-worker"] for n in range(4)}
        assert served_by == {"decode-0", "decode-1"}
        assert "KV pool of" not in scaled.stderr + server.log

        family = family_of(server)
        home = psutil.Process(api.workers()["decode-0"]["pids"][0]).environ()["HOME"]
        agents = [p for p in filter(is_running, family) if "Agent" in p.cmdline()[0]]
        server.kill()
        assert_all_end(set(family) - set(agents))
        for agent in filter(is_running, agents):  # Ray's agents take a minute to give up.
            agent.kill()
        assert Path(home).name.startswith("kv-")
        with temporary_home(Path(home).parent):  # As the next `kvrelay serve` does.
            assert not Path(home).exists()


@pytest.fixture(scope="module")
def one_worker(tiny):
    """The pages are large, so that memory limits a default pool, not the number of pages."""
    with served(tiny().folder, "--prefill", 0, "--page-size", 256) as running:
        yield running


@pytest.mark.slow
def test_a_stalled_ray_control_service_does_not_pause_the_router(one_worker):
    server, api = one_worker
    [control_service] = [p for p in family_of(server) if p.name() == "gcs_server"]
    with ThreadPoolExecutor() as pool:
        control_service.suspend()
        try:
            scaling = pool.submit(api.http.post, "/scale", json={"decode": 1, "prefill": 1})
            for token in range(10):
                assert api.http.get("/health", timeout=10).status_code == 200
                assert len(api.generate([token])) == 8
            assert not scaling.done()
        finally:
            control_service.resume()
        assert scaling.result().status_code == 200


@pytest.mark.slow
def test_an_added_worker_with_a_smaller_pool_is_reported(one_worker):
    server, api = one_worker
    scaled = run("kvrelay", "scale", "--url", api.url, "--prefill", 0, "--decode", 2)
    first, added = (256 * api.workers()[f"decode-{n}"]["pages"]["total"] for n in range(2))
    message = f"decode-1 has a KV pool of {added:,} tokens, but decode-0 has {first:,}"
    assert (scaled.returncode, f"warning: {message}" in scaled.stderr) == (0, True)
    server.wait_for_log(f"WARNING {message}")


@pytest.mark.slow
def test_sigterm_during_start_up_leaves_no_process(tiny):
    with Program(BIN / "kvrelay", "serve", tiny().folder, "--port", 0) as server:
        wait_for(lambda: len(family_of(server)) >= 3, "Ray to be starting")
        family = family_of(server)
        server.process.terminate()
        server.process.wait(60)
        assert_all_end(family)
        assert "Traceback" not in server.log


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--decode-max-total-tokens", 3], "decode-0 could not start: --max-total-tokens"),
        (["--prefill-page-size", 8], "prefill-0 uses --page-size 8 but decode-0 uses 16"),
    ],
)
def test_a_cluster_that_cannot_serve_ends_with_the_cause(tiny, flags, message):
    assert message in only_error(run("kvrelay", "serve", tiny().folder, "--port", 0, *flags))


@pytest.mark.slow
def test_it_joins_the_ray_in_ray_address_and_leaves_it_running(tiny):
    script = """
import os, signal
from kvrelay.cluster.ray_setup.runtime import ray_runtime
signal.signal(signal.SIGTERM, signal.default_int_handler)
with ray_runtime(1):
    import ray
    print("head", ray.get_runtime_context().gcs_address, os.environ["HOME"], flush=True)
    signal.pause()
"""
    with Program(sys.executable, "-P", "-c", script) as head:
        address, home = head.wait_for_log(r"head (\S+) (\S+)\n").groups()
        env = {"RAY_ADDRESS": address, "HOME": home, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        with served(tiny().folder, "--prefill", 0, env=env) as (_, api):
            tiny().assert_greedy([5, 6], api.generate([5, 6]), 8)
            actor = psutil.Process(api.workers()["decode-0"]["pids"][0])
            assert actor in family_of(head)
        assert_all_end([actor])
        assert head.process.poll() is None


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


@pytest.mark.slow
def test_a_private_ray_contacts_nothing_outside_the_machine(tiny, tmp_path):
    """In a network namespace with only loopback, so that even a failure sends nothing out."""
    need_program("strace", "on Linux, install strace")
    need_namespaces()
    script = """
import subprocess, sys
from tests.support.programs import served
subprocess.run("ip link set lo up".split(), check=True)
with served(sys.argv[1]) as (_, api):
    api.generate(list(range(100)))
"""
    trace = tmp_path / "trace"
    strace = [
        "strace",
        "-f",
        "--seccomp-bpf",
        "-e",
        "trace=connect,sendto,sendmsg,sendmmsg",
        "-o",
        trace,
    ]
    with Program("unshare", "-rn", *strace, sys.executable, "-c", script, tiny().folder) as traced:
        assert traced.process.wait(300) == 0
    pattern = r'_port=htons\((\d+)\), (?:sin_addr=inet_addr\(|sin6_flowinfo.*?AF_INET6, )"([^"]+)"'
    targets = set(re.findall(pattern, trace.read_text()))
    assert len(targets) > 5
    assert {
        (host, port) for port, host in targets if port == "53" or not is_loopback(host)
    } == set()
