"""The commands under "On a Ray cluster" in docs/deploying.md, run as they are written.

They use Ray's fixed ports and leave daemons, so they run in network and PID namespaces of their
own. Only the model, the device and the numbers of workers are changed, to fit a small machine.
The command for the other nodes is left out: a Ray that is kept on loopback refuses it.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
import yaml

from kvrelay.cluster.ray_setup.runtime import private_home
from tests.support.needs import need_namespaces, need_program
from tests.support.programs import BIN, ROOT, Api, Program, wait_for


def documented_blocks():
    section = (ROOT / "docs/deploying.md").read_text().split("## On a Ray cluster")[1]
    return re.findall(r"```sh\n(.*?)```", section.split("\n## ")[0], re.DOTALL)


def shell(script):
    done = subprocess.run(["sh", "-ec", script], stdout=subprocess.PIPE, text=True, timeout=240)
    assert done.returncode == 0, f"{script}\n{done.stdout}"
    return done.stdout


def is_ready(port):
    try:
        return Api(f"https://127.0.0.1:{port}").http.get("/ready").is_success
    except httpx.TransportError:
        return False


def follow_the_docs(model_folder):
    _install, start_head, _start_node, submit, scale, stop = documented_blocks()
    config = yaml.safe_load((ROOT / "deploy/ray/multi-node.yaml").read_text())
    config |= {"model": model_folder, "device": "cpu", "threads": 1}
    config |= {"prefill": 0, "decode": 1, "prefill-tp-size": 1, "decode-tp-size": 1}
    config |= {"max-total-tokens": 1024, "cpus-per-rank": 0}
    Path("deploy/ray").mkdir(parents=True)
    Path("deploy/ray/multi-node.yaml").write_text(yaml.safe_dump(config))

    shell("ip link set lo up")
    shell(re.sub("IP:(HEAD|NODE)", "IP:127.0.0.1", start_head) + "export -p > head.env")
    in_head_shell = ". ./head.env\n"
    key = shell(in_head_shell + "echo $KVRELAY_API_KEY").strip()
    for _ in range(2):  # The second submit uses the same id.
        shell(in_head_shell + submit)
        wait_for(lambda: is_ready(8000) and is_ready(8001), "both routers", 200, interval_s=1)
        assert "router-0 runs on the node at" in shell(in_head_shell + "ray job logs kvrelay")
        assert len(Api("https://127.0.0.1:8000", key).generate([1])) == 8
        assert Api("https://127.0.0.1:8000").post([1]).status_code == 401
        small_scale = scale.replace("--prefill 6 --decode 2", "--prefill 0 --decode 1")
        scaled = shell(in_head_shell + small_scale.replace("ROUTER", "127.0.0.1"))
        assert scaled == "0 prefill and 1 decode workers\n"
        shell(in_head_shell + stop)


@pytest.mark.slow
def test_the_documented_commands_start_serve_stop_and_submit_again(tiny, tmp_path):
    need_namespaces()
    need_program("openssl", "install it")
    unshare = ["unshare", "-rnmp", "--kill-child", "--mount-proc"]
    env = {"PATH": f"{BIN}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-m", "tests.deploy.test_ray_docs", tiny().folder]
    with Program(*unshare, *command, env=env, cwd=tmp_path) as inside:
        try:
            assert inside.process.wait(580) == 0
        finally:
            inside.kill()  # unshare ignores SIGTERM while it waits.


if __name__ == "__main__":
    del os.environ["PYTHONPATH"]
    with private_home() as home:  # Keeps Ray's token, files and connections to this test.
        os.environ["RAY_TMPDIR"] = home
        follow_the_docs(sys.argv[1])
