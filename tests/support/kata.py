"""The requests that containerd and Kata 4.1 make for a pod, and an agent that judges them with OPA."""

import json
import secrets
import subprocess
from contextlib import contextmanager
from pathlib import PurePosixPath

import httpx2

from tests.support import needs
from tests.support.chart import expanded
from tests.support.gateway import eventually
from tests.support.ports import free_ports

SHARED = "/run/kata-containers/shared/containers"
SANDBOX_SHM = "/run/kata-containers/sandbox/shm"
SANDBOX_ID = "5a" * 32
_SAFE = ["nosuid", "noexec", "nodev"]
_MASKED = "acpi asound interrupts kcore keys latency_stats timer_list timer_stats sched_debug scsi"

_HARNESS = """package harness
answer := found if {
    name := input.name
    request := input.request
    state := input.state
    pins := object.get(input, "pins", data.agent_policy.pins)
    found := data.agent_policy[name] with input as request with data.pstate as state
        with data.agent_policy.pins as pins
}
"""


class Agent:
    """Keeps the policy's state, and refuses a request without a rule, as Kata's does."""

    def __init__(self, client):
        self._client = client
        self.state = {}

    def allows(self, name, request, pins=None):
        question = {"name": name, "request": request, "state": self.state} | ({"pins": pins} if pins else {})
        answer = self._client.post("/v1/data/harness/answer", json={"input": question}).raise_for_status()
        result = answer.json().get("result", False)
        if isinstance(result, bool):
            return result
        for change in result["ops"]:
            assert change["op"] == "add"
            self.state[change["path"].removeprefix("/pstate/")] = change["value"]
        return result["allowed"]


@contextmanager
def opa(policy, folder):
    (folder / "policy.rego").write_text(policy)
    (folder / "harness.rego").write_text(_HARNESS)
    address = f"127.0.0.1:{free_ports(1)[0]}"
    options = ["--server", "--skip-version-check", "--log-level=error", f"--addr={address}"]
    with (
        subprocess.Popen(
            [needs.program("opa"), "run", *options, folder], stdout=subprocess.DEVNULL
        ) as server,
        httpx2.Client(base_url=f"http://{address}", trust_env=False, timeout=60) as client,
    ):

        def is_up():
            assert server.poll() is None, "OPA refused the policy"
            try:
                return client.get("/health").is_success
            except httpx2.TransportError:
                return False

        try:
            eventually(is_up, 60)
            yield client
        finally:
            server.kill()


def mount(destination, kind, source, *options):
    return {"destination": destination, "type_": kind, "source": source, "options": list(options)}


def storage(driver, source, fstype, mount_point, *, options=(), driver_options=()):
    return {
        "driver": driver,
        "driver_options": list(driver_options),
        "source": source,
        "fstype": fstype,
        "options": list(options),
        "mount_point": mount_point,
        "fs_group": None,
        "shared": False,
    }


def copy_of(container_id, destination):
    return f"{SHARED}/{container_id}-0123456789abcdef-{PurePosixPath(destination).name}"


def copy_file(path, kind="Regular", *, mode=0o400, target=None):
    mode |= {"Regular": 0o100000, "Directory": 0o40000, "Symlink": 0o120000, "Unknown": 0o20000}[kind]
    fields = {"file_size": 0, "dir_mode": 0o750, "uid": 0, "gid": 0, "offset": 0}
    return {"path": path, "file_type": kind, "symlink_target": target, "file_mode": mode, **fields}


def create_sandbox():
    options = ["noexec", "nosuid", "nodev", "mode=1777", "size=67108864"]
    return {
        "hostname": "chat-server-0",
        "dns": ["nameserver 10.96.0.10"],
        "storages": [storage("ephemeral", "shm", "tmpfs", SANDBOX_SHM, options=options)],
        "sandbox_pidns": False,
        "sandbox_id": SANDBOX_ID,
        "guest_hook_path": "",
        "kernel_modules": [],
    }


def create_pause():
    request = _create(SANDBOX_ID, "sandbox", "pause", ["/pause"], ["PATH=/usr/sbin:/usr/bin"], ["CAP_KILL"])
    request["OCI"]["Process"]["User"] |= {"UID": 65535, "GID": 65535, "AdditionalGids": [65535]}
    request["OCI"]["Annotations"]["nerdctl/network-namespace"] = "/var/run/netns/cni-0"
    request["OCI"]["Mounts"] += [
        mount("/dev/shm", "bind", SANDBOX_SHM, "rbind"),
        mount("/etc/resolv.conf", "bind", copy_of(SANDBOX_ID, "resolv.conf"), "rbind", "ro", *_SAFE),
    ]
    return request


def create_server(rendered):
    container, container_id = rendered.container, secrets.token_hex(32)
    security = container["securityContext"]
    assert security["capabilities"]["drop"] == ["ALL"]
    environment = {
        "HOSTNAME": "chat-server-0",
        **rendered.environment,
        **{each["name"]: "a/Secret+value" for each in container["env"] if "valueFrom" in each},
        "KUBERNETES_SERVICE_HOST": "10.96.0.1",
        "KUBERNETES_SERVICE_PORT_HTTPS": "443",
        "KUBERNETES_PORT_443_TCP": "tcp://[fd00::1]:443",
    }
    request = _create(
        container_id,
        "container",
        container["image"],
        [expanded(word, environment) for word in container["command"]],
        [f"{name}={value}" for name, value in environment.items()],
        [f"CAP_{name}" for name in security["capabilities"]["add"]],
    )
    oci = request["OCI"]
    oci["Root"]["Readonly"] = security["readOnlyRootFilesystem"]
    oci["Process"] |= {
        "Cwd": container["workingDir"],
        "NoNewPrivileges": not security["allowPrivilegeEscalation"],
    }
    oci["Process"]["User"] |= {"UID": security["runAsUser"], "GID": security["runAsGroup"]}
    oci["Mounts"].append(mount("/sys/fs/cgroup", "cgroup", "cgroup", *_SAFE, "relatime", "ro"))
    for path in ("/etc/hosts", "/dev/termination-log", "/etc/hostname", "/etc/resolv.conf"):
        oci["Mounts"].append(mount(path, "bind", copy_of(container_id, path), "rbind", "rprivate", "rw"))
    _add_volumes(request, rendered)
    _add_devices(request, container)
    return request


def _add_volumes(request, rendered):
    assert rendered.pod["spec"]["automountServiceAccountToken"] is False
    volumes = {each["name"]: each for each in rendered.pod["spec"]["volumes"]}
    for each in rendered.container["volumeMounts"]:
        volume, source = volumes[each["name"]], copy_of(request["container_id"], each["mountPath"])
        if volume.get("emptyDir") == {"medium": "Memory"}:
            source = f"/run/kata-containers/sandbox/ephemeral/{each['name']}"
            request["storages"].append(storage("ephemeral", "tmpfs", "tmpfs", source))
        elif volume.get("hostPath", {}).get("path", "").startswith("/sys/"):
            source = volume["hostPath"]["path"]
        access = "ro" if each.get("readOnly") else "rw"
        request["OCI"]["Mounts"].append(mount(each["mountPath"], "bind", source, "rbind", "rprivate", access))


def device(kind, name, path, *options):
    return {"type_": kind, "id": name, "container_path": path, "vm_path": "", "options": list(options)}


def device_node(path, kind="b", mode=0o660):
    return {"Path": path, "Type": kind, "Major": 8, "Minor": 16, "FileMode": mode, "UID": 0, "GID": 6}


def _add_devices(request, container):
    for at in range(int(container["resources"]["limits"]["nvidia.com/pgpu"])):
        request["OCI"]["Annotations"][f"cdi.k8s.io/vfio{at}"] = f"nvidia.com/gpu={at}"
        path = f"/dev/vfio/devices/vfio{at}"
        request["devices"].append(device("vfio-pci-gk", f"vfio{at}", path, f"0000:6{at}:00.0=0{at}/00"))
    for each in container.get("volumeDevices", ()):
        request["devices"].append(device("scsi", "0:0", each["devicePath"]))
        request["OCI"]["Linux"]["Devices"].append(device_node(each["devicePath"]))


def pull_options(kind):
    return ["image_guest_pull=" + json.dumps({"metadata": {"io.kubernetes.cri.container-type": kind}})]


def _create(container_id, kind, image, args, environment, capabilities):
    root = f"/run/kata-containers/{container_id}/rootfs"
    held = {name: list(capabilities) for name in ("Bounding", "Effective", "Permitted")}
    oci = {
        "Version": "1.2.0",
        "Root": {"Path": root, "Readonly": True},
        "Hostname": "",
        "Annotations": {
            "io.katacontainers.pkg.oci.bundle_path": f"/run/containerd/k8s.io/{container_id}",
            "io.katacontainers.pkg.oci.container_type": f"pod_{kind}",
            "io.kubernetes.cri.container-type": kind,
            "io.kubernetes.cri.sandbox-id": SANDBOX_ID,
        },
        "Process": {
            "Terminal": False,
            "ConsoleSize": None,
            "User": {"UID": 0, "GID": 0, "AdditionalGids": [0], "Username": ""},
            "Args": args,
            "Env": environment,
            "Cwd": "/",
            "Capabilities": {**held, "Inheritable": [], "Ambient": []},
            "Rlimits": [],
            "NoNewPrivileges": True,
            "ApparmorProfile": "cri-containerd.apparmor.d",
            "OOMScoreAdj": -997,
            "SelinuxLabel": "",
        },
        "Mounts": [
            mount("/proc", "proc", "proc", *_SAFE),
            mount("/dev", "tmpfs", "tmpfs", "nosuid", "strictatime", "mode=755", "size=65536k"),
            mount(
                "/dev/pts",
                "devpts",
                "devpts",
                *_SAFE[:2],
                "newinstance",
                "ptmxmode=0666",
                "mode=0620",
                "gid=5",
            ),
            mount("/dev/mqueue", "mqueue", "mqueue", *_SAFE),
            mount("/sys", "sysfs", "sysfs", *_SAFE, "ro"),
        ],
        "Linux": {
            "CgroupsPath": f"kubepods-pod0.slice:cri-containerd:{container_id}",
            "Namespaces": [{"Type": name, "Path": ""} for name in ("ipc", "uts", "mount")],
            "MaskedPaths": [*(f"/proc/{name}" for name in _MASKED.split()), "/sys/firmware"],
            "ReadonlyPaths": [f"/proc/{name}" for name in ("bus", "fs", "irq", "sys", "sysrq-trigger")],
            "Resources": {
                "CPU": {"Shares": 2},
                **{name: [] for name in ("Devices", "HugepageLimits")},
                **dict.fromkeys(("Memory", "Pids", "BlockIO", "Network")),
            },
            "Sysctl": {"net.ipv4.ip_unprivileged_port_start": "0"},
            **{name: [] for name in ("UIDMappings", "GIDMappings", "Devices")},
            **dict.fromkeys(("RootfsPropagation", "MountLabel"), ""),
            **dict.fromkeys(("Seccomp", "IntelRdt")),
        },
        **dict.fromkeys(("Hooks", "Solaris", "Windows")),
    }
    return {
        "container_id": container_id,
        "exec_id": container_id,
        "string_user": None,
        "devices": [],
        "storages": [storage("image_guest_pull", image, "overlay", root, driver_options=pull_options(kind))],
        "OCI": oci,
        "sandbox_pidns": False,
        "shared_mounts": [],
        **dict.fromkeys(("stdin_port", "stdout_port", "stderr_port"), 0),
    }
