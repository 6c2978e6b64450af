import pytest

from kvrelay.common.machine import available_memory_bytes, usable_cores

MIB = 1 << 20
VERSION_2 = {
    "proc/self/cgroup": "0::/pod/app\n",
    "sys/fs/cgroup/pod/app/memory.max": "max\n",
    "sys/fs/cgroup/pod/app/memory.current": f"{MIB}\n",
    "sys/fs/cgroup/pod/memory.max": f"{100 * MIB}\n",
    "sys/fs/cgroup/pod/memory.current": f"{40 * MIB}\n",
    "sys/fs/cgroup/pod/memory.stat": f"anon 1\ninactive_file {10 * MIB}\n",
    "sys/fs/cgroup/pod/app/cpu.max": "50000 100000\n",
}
VERSION_1 = {
    "proc/self/cgroup": "4:memory:/docker/1\n3:cpu,cpuacct:/docker/1\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{100 * MIB}\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": f"{30 * MIB}\n",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "100000\n",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
}


@pytest.mark.parametrize("files", [VERSION_2, VERSION_1], ids=["v2", "v1"])
def test_a_containers_limits_are_respected(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (available_memory_bytes(tmp_path), usable_cores(tmp_path)) == (70 * MIB, 1)


def test_a_machine_without_proc_has_no_limit(tmp_path):
    assert available_memory_bytes(tmp_path) > 100 * MIB
    assert usable_cores(tmp_path) >= usable_cores()
