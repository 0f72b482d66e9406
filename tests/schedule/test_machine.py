"""The limits of a container or a batch job, read from stand-ins for /proc and /sys."""

import os

import pytest

from opcase import machine

MIB = 1 << 20
# For each: /proc/self/cgroup, the mounts with their roots, and the groups' files.
SYSTEMS = {
    "slurm, version 2": (
        "0::/slurm/job/step/task",
        [("/", "unified", "cgroup2 cgroup2 rw")],
        {
            "unified/slurm/memory.max": 900 * MIB,
            "unified/slurm/job/memory.max": 300 * MIB,
            "unified/slurm/job/cpu.max": "250000 100000",
            "unified/slurm/job/step/task/memory.max": "max",
            "unified/slurm/job/step/task/cpu.max": "max 100000",
            "unified/slurm/other/memory.max": MIB,
        },
    ),
    "slurm, version 1": (
        "4:memory:/slurm/job/step\n2:cpu,cpuacct:/batch/job\n0::/",
        [("/", "memory", "cgroup cgroup rw,memory"), ("/", "cpu", "cgroup cgroup rw,cpu,cpuacct")],
        {
            "memory/memory.limit_in_bytes": 2**63 - 4096,
            "memory/slurm/job/memory.limit_in_bytes": 300 * MIB,
            "cpu/batch/cpu.cfs_quota_us": 300000,
            "cpu/batch/cpu.cfs_period_us": 100000,
            "cpu/batch/job/cpu.cfs_quota_us": -1,
            "cpu/batch/job/cpu.cfs_period_us": 100000,
        },
    ),
    "a pod that sees only its own part of the tree": (
        "0::/kubepods/pod/inner",
        [("/kubepods/pod", "unified", "cgroup2 cgroup2 rw")],
        {"unified/cpu.max": "300000 100000", "unified/inner/memory.max": 300 * MIB},
    ),
}


@pytest.fixture
def on_64_cores(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_PROCESS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    for name in ("machine_memory", "cpu_quota"):
        monkeypatch.setattr(machine, name, getattr(machine, name).__wrapped__)


@pytest.mark.parametrize("system", SYSTEMS)
def test_the_tightest_enclosing_limit_holds(on_64_cores, write, tmp_path, system):
    groups, mounts, files = SYSTEMS[system]
    write("cgroup", groups)
    lines = [f"1 0 0:1 {root} {tmp_path / place} rw - {kind}" for root, place, kind in mounts]
    write("mountinfo", "\n".join(["0 0 8:1 / / rw - ext4 /dev/sda rw", *lines]))
    for name, limit in files.items():
        write(name, f"{limit}\n")
    assert (machine.machine_memory(), machine.usable_cores()) == (300 * MIB, 3)


def test_without_cgroups_the_whole_machine_is_usable(on_64_cores):
    import psutil

    assert (machine.machine_memory(), machine.usable_cores()) == (psutil.virtual_memory().total, 64)
