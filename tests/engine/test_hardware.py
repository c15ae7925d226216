"""Control groups' limits, read from folders that are laid out as the kernel's are."""

import os

import pytest

from kvbaton.engine import cgroups
from kvbaton.engine.hardware import free_host_memory, num_cores
from tests.support.resources import leave_memory

GIB = 1 << 30
NO_V1_LIMIT = 9223372036854771712
V2 = "30 24 0:26 {root} {base} rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1 = """\
31 24 0:27 / {base} rw - tmpfs tmpfs rw,mode=755
32 31 0:28 {root} {base}/cpu,cpuacct rw shared:9 - cgroup cgroup rw,cpu,cpuacct
33 31 0:29 {root} {base}/memory rw shared:10 - cgroup cgroup rw,memory
34 31 0:30 / {base}/unified rw - cgroup2 cgroup2 rw"""
IN_V1_JOB = "5:cpuset:/\n4:memory:/slurm/job\n3:cpu,cpuacct:/slurm/job\n0::/"


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Lays out the groups of a host that has 64 cores and 100 GiB free."""
    monkeypatch.setattr(cgroups, "PROC", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    leave_memory(monkeypatch, 100 * GIB)

    def lay_out(membership, mounts, files, root="/"):
        (tmp_path / "cgroup").write_text(membership + "\n")
        (tmp_path / "mountinfo").write_text(mounts.format(root=root, base=tmp_path / "fs") + "\n")
        for name, content in files.items():
            (tmp_path / "fs" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "fs" / name).write_text(f"{content}\n")

    return lay_out


def test_a_host_without_control_groups_or_limits_is_used_whole(host):
    assert (free_host_memory(), num_cores()) == (100 * GIB, 64)
    host("0::/a", V2, {"a/memory.max": "max", "a/memory.current": GIB, "a/cpu.max": "max 100000"})
    assert (free_host_memory(), num_cores()) == (100 * GIB, 64)


def test_a_containers_limit_is_less_what_it_uses_but_not_less_its_page_cache(host):
    host("0::/", V2, {"memory.max": 4 * GIB, "memory.current": 7 * GIB // 2, "cpu.max": "50000 100000"})
    assert (free_host_memory(), num_cores()) == (GIB // 2, 1)
    host("0::/", V2, {"memory.stat": f"file {3 * GIB}\nshmem {GIB}\nactive_file {GIB}\ninactive_file {GIB}"})
    assert free_host_memory() == 5 * GIB // 2


@pytest.mark.parametrize("limit", ["memory.max", "memory.high"])
@pytest.mark.parametrize(("tight", "loose"), [("a.slice", "a.slice/b.service"), ("a.slice/b.service", "a.slice")])
def test_the_tightest_of_a_group_and_its_parents_counts(host, limit, tight, loose):
    files = {f"{tight}/{limit}": 8 * GIB, f"{tight}/memory.current": 5 * GIB, f"{tight}/cpu.max": "250000 100000"}
    files |= {f"{loose}/{limit}": 6 * GIB, f"{loose}/memory.current": GIB, f"{loose}/cpu.max": "800000 100000"}
    host("0::/a.slice/b.service", V2, files | {"other.slice/memory.max": 1})
    assert (free_host_memory(), num_cores()) == (3 * GIB, 2)


@pytest.mark.parametrize(("root", "limited"), [("/", "slurm"), ("/", "slurm/job"), ("/slurm/job", ".")])
def test_version_1_counts_on_a_host_and_in_a_container(host, root, limited):
    unlimited = {"memory/memory.limit_in_bytes": NO_V1_LIMIT, "cpu,cpuacct/cpu.cfs_quota_us": -1}
    host(IN_V1_JOB, V1, unlimited | {"cpu,cpuacct/cpu.cfs_period_us": 100000}, root)
    assert (free_host_memory(), num_cores()) == (100 * GIB, 64)
    files = {
        f"memory/{limited}/memory.limit_in_bytes": 4 * GIB,
        f"memory/{limited}/memory.usage_in_bytes": 3 * GIB,
        f"memory/{limited}/memory.stat": f"inactive_file 0\ntotal_inactive_file {GIB}",
        f"cpu,cpuacct/{limited}/cpu.cfs_quota_us": 300000,
        f"cpu,cpuacct/{limited}/cpu.cfs_period_us": 100000,
    }
    host(IN_V1_JOB, V1, files, root)
    assert (free_host_memory(), num_cores()) == (2 * GIB, 3)
