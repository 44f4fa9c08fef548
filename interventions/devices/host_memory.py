"""How much of the machine's memory this process may use."""

from pathlib import Path

import psutil


def host_memory() -> int:
    """Returns the machine's bytes of memory, or else the limit of a container or a Slurm job."""
    return min([psutil.virtual_memory().total, *cgroup_limits(Path("/"))])


def cgroup_limits(root: Path) -> list[int]:
    """Returns Linux's limits on the memory of this process's control group, and of those above."""
    membership = root / "proc/self/cgroup"
    files = []
    for line in _text(membership).splitlines():
        _, controllers, group = line.split(":", 2)
        levels = [Path(group.lstrip("/")), *Path(group.lstrip("/")).parents]
        # Version 2 has one tree and names no controller. Version 1 has a tree for each.
        if not controllers:
            files += [level / "memory.max" for level in levels]
        elif "memory" in controllers.split(","):
            files += ["memory" / level / "memory.limit_in_bytes" for level in levels]
    limits = [_text(root / "sys/fs/cgroup" / file).strip() for file in files]
    return [int(limit) for limit in limits if limit.isdigit()]


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except OSError:
        return ""
