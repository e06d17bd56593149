"""How much memory this process may still take: in a container, the host's is not ours."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

# For each version of Linux's control groups: the folder, the limit, the use, and the counter of
# file pages, which the system gives up on demand.
_V2 = "", "memory.max", "memory.current", "file"
_V1 = "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_cache"


def free_bytes(root: Path = Path("/")) -> int:
    import psutil

    return max(min([int(psutil.virtual_memory().available), *_room_in_groups(root)]), 0)


def _room_in_groups(root: Path) -> Iterator[int]:
    """Yield the bytes left under the limit of this process's cgroup, and of each above it."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit, used, pages = _V1 if controllers else _V2
        group = Path(path.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / mount / each for each in (group, *group.parents)):
            with contextlib.suppress(OSError, ValueError):  # Without a limit, it reads "max".
                room = int((folder / limit).read_text()) - int((folder / used).read_text())
                counters = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                shared = counters.get("total_shmem" if controllers else "shmem", 0)
                yield room + int(counters.get(pages, 0)) - int(shared)
