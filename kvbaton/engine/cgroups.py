"""Reads the limits that Linux control groups put on this process: a container's, a systemd unit's or a Slurm job's.

A limit can be on the process's own group or on any parent of it, in version 1 or version 2 of the interface.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

PROC = Path("/proc/self")


class _MemoryFiles(NamedTuple):
    limit: str
    usage: str
    stat_prefix: str  # of the counters in memory.stat that include the group's children


_MEMORY_FILES = (
    _MemoryFiles("memory.max", "memory.current", ""),
    _MemoryFiles("memory.high", "memory.current", ""),  # above it, the kernel throttles the process
    _MemoryFiles("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),  # version 1
)


def memory_left() -> Iterator[int]:
    """Yields the bytes that each memory limit still allows. The page cache gives way, so it counts as free."""
    for group in _groups("memory"):
        for files in _MEMORY_FILES:
            limit = _read_numbers(group / files.limit)
            if limit:
                (usage,) = _read_numbers(group / files.usage) or [0]
                stats = dict(line.split() for line in _read(group / "memory.stat").splitlines())
                cached = sum(int(stats.get(files.stat_prefix + name, 0)) for name in ("active_file", "inactive_file"))
                yield max(0, limit[0] - usage + cached)


def cpu_quotas() -> Iterator[float]:
    """Yields each CPU quota, in cores."""
    for group in _groups("cpu"):
        for names in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
            numbers = [number for name in names for number in _read_numbers(group / name)]
            if len(numbers) == 2:
                quota, period = numbers
                yield quota / period


def _groups(controller: str) -> Iterator[Path]:
    """Yields the folders of this process's group and of its parents, as far up as they are mounted."""
    own_paths = {}
    for line in _read(PROC / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            own_paths["cgroup2"] = Path(path)
        elif controller in controllers.split(","):
            own_paths["cgroup"] = Path(path)
    for line in _read(PROC / "mountinfo").splitlines():
        _, _, _, root, mount_point, *_, filesystem, _, options = line.split(" ")
        if filesystem not in own_paths or (filesystem == "cgroup" and controller not in options.split(",")):
            continue
        own = own_paths[filesystem]
        # A container's mount has the container's own group as its root.
        below_root = own.relative_to(root) if own.is_relative_to(root) else Path()
        for group in (below_root, *below_root.parents):
            yield mount_point / group


def _read(file: Path) -> str:
    """Returns no text for a file that this system lacks, or hides."""
    try:
        return file.read_text(errors="surrogateescape")
    except OSError:
        return ""


def _read_numbers(file: Path) -> list[int]:
    """Returns no numbers if the file says that there is no limit, which is "max" or -1."""
    words = _read(file).split()
    return [int(word) for word in words] if all(word.isdecimal() for word in words) else []
