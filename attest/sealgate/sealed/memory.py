"""Whether a model's plaintext fits in this machine's memory and in its container's."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from sealgate.errors import SealgateError
from sealgate.sealed.manifest import Manifest

# For buffers, threads and the kernel's bookkeeping.
_HEADROOM_BYTES = 64 << 20


class _Controller(NamedTuple):
    limit: str
    usage: str
    # The kernel's file lists leave out memfds and tmpfs, which `cache` and `file` count but it cannot drop.
    reclaimable: tuple[str, ...]


_CONTROLLERS = {
    "cgroup": _Controller(
        "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
    ),
    "cgroup2": _Controller(
        "memory.max", "memory.current", ("active_file", "inactive_file", "slab_reclaimable")
    ),
}


def check_memory(manifest: Manifest, *, proc: Path = Path("/proc")) -> None:
    """Raises unless the plaintext fits now. The kernel's own answer would be to kill a process."""
    needed = manifest.total_bytes + _HEADROOM_BYTES
    tightest = min([*_free_on_machine(proc), *_free_in_cgroups(proc)], default=None)
    if tightest and tightest[0] < needed:
        free, where = tightest
        raise SealgateError(
            f"not enough memory to unseal the model: it needs {needed >> 20:,} MiB, "
            f"and {max(free, 0) >> 20:,} MiB are free {where}",
            next_step="Give the machine or container more memory, or seal a smaller or quantized model.",
        )


def _free_on_machine(proc: Path) -> Iterator[tuple[int, str]]:
    if found := re.search(r"^MemAvailable:\s+(\d+) kB", _read(proc / "meminfo"), re.MULTILINE):
        yield int(found[1]) << 10, "on this machine"


def _free_in_cgroups(proc: Path) -> Iterator[tuple[int, str]]:
    for group, controller in _cgroups(proc):
        limit, usage = _read(group / controller.limit).strip(), _read(group / controller.usage).strip()
        if limit.isdigit() and usage.isdigit():
            counters = dict(re.findall(r"^(\w+) (\d+)$", _read(group / "memory.stat"), re.MULTILINE))
            reclaimable = sum(int(counters.get(name, 0)) for name in controller.reclaimable)
            yield int(limit) - int(usage) + reclaimable, f"under the limit in {group / controller.limit}"


def _cgroups(proc: Path) -> Iterator[tuple[Path, _Controller]]:
    """This process's memory cgroup and those above it, as far as they are mounted."""
    own = {}
    for controllers, path in re.findall(r"^\d+:([^:]*):(.*)$", _read(proc / "self/cgroup"), re.MULTILINE):
        if not controllers or "memory" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    mounts = r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S+ \S+$"
    for root, mount_point, kind in re.findall(mounts, _read(proc / "self/mountinfo"), re.MULTILINE):
        if kind in own and own[kind].is_relative_to(_unescape(root)):
            below = own[kind].relative_to(_unescape(root))
            for level in (below, *below.parents):
                yield Path(_unescape(mount_point), level), _CONTROLLERS[kind]


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), field)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
