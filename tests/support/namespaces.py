"""Runs a test's scenario with a network, a resolver and mounts of its own."""

import subprocess
import sys
from pathlib import Path

from tests.support.models import Model
from tests.support.needs import need_namespaces
from tests.support.programs import Program


def shell(script):
    subprocess.run(["sh", "-ec", script], check=True)


def in_namespaces(scenario, model, folder, *arguments):
    """The scenario's module must call `run_scenario` when it is run."""
    need_namespaces()
    command = [sys.executable, "-m", scenario.__module__, scenario.__name__]
    with Program("unshare", "-rnm", *command, model.folder, folder, *arguments) as inside:
        assert inside.process.wait(900) == 0


def run_scenario(scenarios):
    shell("ip link set lo up; mount -t tmpfs none /run")
    scenarios[sys.argv[1]](Model(Path(sys.argv[2])), Path(sys.argv[3]), *sys.argv[4:])


def add_network(name, n):
    """A namespace at 10.77.n.2, with this one as its gateway. Returns how to enter it."""
    shell(f"""
        ip netns add {name}
        ip link add to-{name} type veth peer name eth0 netns {name}
        ip address add 10.77.{n}.1/24 dev to-{name}; ip link set to-{name} up
        ip -n {name} address add 10.77.{n}.2/24 dev eth0
        ip -n {name} link set eth0 up; ip -n {name} link set lo up
        ip -n {name} route add default via 10.77.{n}.1
    """)
    # UCX finds interfaces in /sys, which `ip` mounts anew. A container may forbid that.
    if subprocess.run([*(enter := ["ip", "netns", "exec", name]), "true"]).returncode == 0:
        return enter
    return ["nsenter", f"--net=/run/netns/{name}"]


def forward(on):
    Path("/proc/sys/net/ipv4/ip_forward").write_text(str(int(on)))


def own_hosts_file(folder):
    """From now on, all that the resolver knows."""
    (folder / "hosts").touch()
    (folder / "nsswitch.conf").write_text("hosts: files\n")
    (folder / "host.conf").write_text("multi on\n")
    for name in ("hosts", "nsswitch.conf", "host.conf"):
        if Path("/etc", name).exists():
            subprocess.run(["mount", "--bind", folder / name, f"/etc/{name}"], check=True)
    return folder / "hosts"
