import pytest

from sealgate.errors import SealgateError
from sealgate.sealed import Manifest, ModelFile, check_memory
from tests.support.models import write_files

GIB = 1 << 30


def check(root, gibibytes):
    file = ModelFile(path="model.safetensors", size=int(gibibytes * GIB), sha256=bytes(32))
    check_memory(Manifest((file,)), proc=root / "proc")


def machine(root, *, cgroup="", mount="", groups=None):
    files = {
        "proc/meminfo": f"MemTotal: {128 << 20} kB\nMemFree: 1024 kB\nMemAvailable:   {64 << 20} kB\n",
        "proc/self/cgroup": cgroup,
        "proc/self/mountinfo": f"22 1 8:1 / / rw - ext4 /dev/sda1 rw\n{mount}\n",
        **(groups or {}),
    }
    write_files(root, {path: str(text).encode() for path, text in files.items()})


def assert_room_for(root, gibibytes, where):
    check(root, gibibytes - 0.5)
    with pytest.raises(SealgateError, match=f"{gibibytes * 1024:,} MiB are free .*{where}"):
        check(root, gibibytes)


def test_the_machine_alone(tmp_path):
    machine(tmp_path)
    assert_room_for(tmp_path, 64, "on this machine")


def test_cgroup_v2_counts_cache_as_free_but_not_shared_memory(tmp_path):
    machine(
        tmp_path,
        cgroup="0::/\n",
        mount=f"30 22 0:26 / {tmp_path}/c\\040group rw shared:4 - cgroup2 cgroup2 rw,nsdelegate",
        groups={
            "c group/memory.max": 10 * GIB,
            "c group/memory.current": 9 * GIB,
            "c group/memory.stat": f"file {8 * GIB}\nshmem {3 * GIB}\n"
            f"active_file {2 * GIB}\ninactive_file {3 * GIB}\n",
        },
    )
    assert_room_for(tmp_path, 6, "memory.max")


def test_a_parent_cgroup_can_be_the_tightest(tmp_path):
    machine(
        tmp_path,
        cgroup="0::/pod/container\n",
        mount=f"30 22 0:26 / {tmp_path}/cg rw - cgroup2 cgroup2 rw",
        groups={
            "cg/pod/container/memory.max": "max\n",
            "cg/pod/container/memory.current": 0,
            "cg/pod/memory.max": 4 * GIB,
            "cg/pod/memory.current": GIB,
        },
    )
    assert_room_for(tmp_path, 3, "pod/memory.max")


@pytest.mark.parametrize(
    ("limit", "room", "where"), [(8 * GIB, 5, "limit_in_bytes"), (9223372036854771712, 64, "this machine")]
)
def test_cgroup_v1_as_docker_mounts_it(tmp_path, limit, room, where):
    machine(
        tmp_path,
        cgroup="5:cpu,cpuacct:/other\n4:memory:/docker/abc\n0::/\n",
        mount=f"40 36 0:36 /docker/abc {tmp_path}/memory ro - cgroup cgroup rw,memory",
        groups={
            "memory/memory.limit_in_bytes": limit,
            "memory/memory.usage_in_bytes": 7 * GIB,
            "memory/memory.stat": f"total_cache {6 * GIB}\ninactive_file 0\n"
            f"total_inactive_file {3 * GIB}\ntotal_active_file {GIB}\n",
        },
    )
    assert_room_for(tmp_path, room, where)
