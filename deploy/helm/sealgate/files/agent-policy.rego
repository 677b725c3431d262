# Sealgate's policy for the Kata agent, revision 1. The chart appends `pins`; docs/kubernetes.md explains both.
# The agent refuses any request that has no rule here.
package agent_policy

import future.keywords.every
import future.keywords.if
import future.keywords.in

default AllowRequestsFailingPolicy := false
default ExecProcessRequest := false
default SetPolicyRequest := false
default WriteStreamRequest := false

default AddARPNeighborsRequest := false
default CopyFileRequest := false
default CreateContainerRequest := false
default CreateSandboxRequest := false
default SignalProcessRequest := false
default StartContainerRequest := false
default UpdateInterfaceRequest := false
default UpdateRoutesRequest := false

default DestroySandboxRequest := true
default GetOOMEventRequest := true
default GuestDetailsRequest := true
default OnlineCPUMemRequest := true
default RemoveContainerRequest := true
default RemoveStaleVirtiofsShareMountsRequest := true
default StatsContainerRequest := true
default WaitProcessRequest := true

# The server's log holds no key, prompt or completion.
default ReadStreamRequest := true

# --- Life cycle: one sandbox, one pause container, and one running server at a time.

remember(key, value) := {"op": "add", "path": concat("/", ["/pstate", key]), "value": value}

CreateSandboxRequest := {"allowed": true, "ops": [remember("sandbox", true)]} if {
	not data.pstate.sandbox
	sets_only(input, {"hostname", "dns", "sandbox_id", "storages"})
	regex.match("^[0-9a-f]{64}$", input.sandbox_id)
	every storage in input.storages {
		sets_only(storage, {"driver", "source", "fstype", "mount_point", "options"})
		[storage.driver, storage.source, storage.fstype] == ["ephemeral", "shm", "tmpfs"]
		storage.mount_point == "/run/kata-containers/sandbox/shm"
		regex.match("^noexec,nosuid,nodev,mode=1777,size=[0-9]+$", concat(",", storage.options))
	}
}

CreateContainerRequest := {"allowed": true, "ops": [remember(id, true), remember(role, id)]} if {
	verdicts := {
		"turn": turn_ok, "image": image_ok, "process": process_ok, "environment": environment_ok,
		"settings": settings_ok, "mounts": mounts_ok, "storages": storages_ok, "devices": devices_ok,
		"annotations": annotations_ok, "isolation": isolation_ok, "other fields": fields_ok,
	}
	failed := [name | some name, verdict in verdicts; verdict != true]
	print("differs from the init-data in:", failed)
	count(failed) == 0
}

# Only the latest server may start, so one whose image did not arrive can be replaced.
StartContainerRequest := {"allowed": true, "ops": [remember("running", true)]} if id == data.pstate.server

StartContainerRequest := {"allowed": true, "ops": []} if id == data.pstate.pause

RemoveContainerRequest := {"allowed": true, "ops": [remember("running", false), remember("server", false)]} if {
	id == data.pstate.server
}

SignalProcessRequest if input.signal in {2, 9, 15}

default turn_ok := false

turn_ok if {
	regex.match("^[0-9a-f]{64}$", id)
	not data.pstate[id]
	role_is_free
}

role_is_free if {
	role == "pause"
	not data.pstate.pause
}

role_is_free if {
	role == "server"
	not data.pstate.running
}

id := input.container_id

oci := input.OCI

roles := {"sandbox": "pause", "container": "server"}

role := roles[oci.Annotations["io.kubernetes.cri.container-type"]]

# --- The image. The guest pulls it by digest; the pause container's is part of the guest.

default image_ok := false

image_ok if {
	pulls := [storage | some storage in input.storages; storage.driver == "image_guest_pull"]
	count(pulls) == 1
	pull := pulls[0]
	sets_only(pull, {"driver", "driver_options", "source", "fstype", "mount_point"})
	pull.fstype == "overlay"
	pull.mount_point == concat("/", ["/run/kata-containers", id, "rootfs"])
	oci.Root == {"Path": pull.mount_point, "Readonly": true}
	is_own_image(pull.source)

	# The agent goes by this metadata when it chooses between its own pause image and a registry.
	count(pull.driver_options) == 1
	startswith(pull.driver_options[0], "image_guest_pull=")
	details := json.unmarshal(trim_prefix(pull.driver_options[0], "image_guest_pull="))
	roles[details.metadata["io.kubernetes.cri.container-type"]] == role
	not details.metadata["io.kubernetes.cri-o.ContainerType"]
}

is_own_image(source) if [role, source] == ["pause", "pause"]

is_own_image(source) if [role, source] == ["server", pins.image]

# --- The process.

default process_ok := false

process_ok if {
	sets_only(oci.Process, {
		"Args", "Env", "Cwd", "User", "Capabilities", "NoNewPrivileges", "Rlimits", "OOMScoreAdj",
		"ApparmorProfile",
	})
	oci.Process.Cwd == "/"
	oci.Process.NoNewPrivileges == true
	every limit in oci.Process.Rlimits { limit.Type == "RLIMIT_NOFILE" }
	is_own_process
}

# The agent takes this process, with its user and capabilities, from its own pause image.
is_own_process if [role, oci.Process.Args] == ["pause", ["/pause"]]

is_own_process if {
	role == "server"
	oci.Process.Args == pins.command
	sets_only(oci.Process.User, {"AdditionalGids"})
	every group in oci.Process.User.AdditionalGids { group == 0 }
	held := oci.Process.Capabilities
	sets_only(held, {"Bounding", "Effective", "Permitted"})
	every names in [held.Bounding, held.Effective, held.Permitted] {
		{trim_prefix(name, "CAP_") | some name in names} == as_set(pins.capabilities)
	}
}

default environment_ok := false

environment_ok if {
	role == "pause"
	every variable in oci.Process.Env { regex.match("^PATH=[a-z/:]+$", variable) }
}

environment_ok if {
	role == "server"
	every variable in oci.Process.Env { is_allowed_variable(variable) }
	every pinned in pins.env { pinned in oci.Process.Env }
	every given in oci.Process.Env { spares_the_shell(given) }
}

# The shell runs as root before the entry point clears anything, and the pins come from the operator's values.
spares_the_shell(variable) if {
	not regex.match("^(LD_|BASH_|GCONV_PATH=|GLIBC_TUNABLES=|LOCPATH=)", variable)
}

spares_the_shell(variable) if {
	regex.match("^LD_LIBRARY_PATH=((/(usr|opt|lib|lib64)(/[A-Za-z0-9_][A-Za-z0-9._+-]*)*/?)?(:|$))+$", variable)
}

is_allowed_variable(variable) if variable in pins.env

is_allowed_variable(variable) if startswith(variable, "SERVER_TOML=")

is_allowed_variable(variable) if {
	some name in pins.secret_env
	startswith(variable, concat("", [name, "="]))
}

is_allowed_variable(variable) if {
	regex.match("^(HOSTNAME|KUBERNETES_(SERVICE|PORT)[A-Z0-9_]*)=[\\[\\]A-Za-z0-9.:/-]*$", variable)
}

# --- server.toml. An unsafe setting can run the operator's code as root, and that code could attest as Sealgate.
# So the file comes in a variable, where this policy can read it. Each line must set one known key.

default settings_ok := false

settings_ok if role == "pause"

settings_ok if {
	role == "server"
	files := [trim_prefix(each, "SERVER_TOML=") | some each in oci.Process.Env; startswith(each, "SERVER_TOML=")]
	count(files) == 1
	regex.match("^[ -~\\n]*$", files[0])
	every line in split(files[0], "\n") { is_allowed_setting(line) }
}

is_allowed_setting(line) if line in {"version = 1", "state_dir = \"/var/lib/sealgate\""}

is_allowed_setting(line) if line in pins.unsafe_settings

is_allowed_setting(line) if {
	some key in pins.free_settings
	startswith(line, concat("", [key, " = "]))
}

is_allowed_setting(line) if {
	some key in pins.file_settings
	startswith(line, concat("", [key, " = "]))
	regex.match("^[a-z_.]+ = \"/etc/sealgate/[A-Za-z0-9][A-Za-z0-9._-]*\"$", line)
}

# --- Mounts. None lies below one that the host fills, where a link could lead it over code.

default mounts_ok := false

mounts_ok if {
	destinations := {mount.destination | some mount in oci.Mounts}
	count(destinations) == count(oci.Mounts)
	every mount in oci.Mounts {
		sets_only(mount, {"destination", "source", "type_", "options"})
		is_allowed_mount(mount)
	}
	every needed in needed_mounts[role] { needed in destinations }
}

needed_mounts := {"pause": [], "server": array.concat(["/proc", "/dev", "/sys"], [path | some path, _ in memory])}

# Destination: volume. These are in the guest's memory.
memory := {"/dev/shm": "shm", "/tmp": "tmp", "/var/lib/sealgate": "state"}

# Destination: type, source and options.
kernel_mounts := {
	"/proc": ["proc", "proc", {"nosuid", "noexec", "nodev"}],
	"/dev": ["tmpfs", "tmpfs", {"nosuid", "strictatime", "mode=755", "size=65536k"}],
	"/dev/pts": ["devpts", "devpts", {"nosuid", "noexec", "newinstance", "ptmxmode=0666", "mode=0620", "gid=5"}],
	"/dev/mqueue": ["mqueue", "mqueue", {"nosuid", "noexec", "nodev"}],
	"/sys": ["sysfs", "sysfs", {"nosuid", "noexec", "nodev", "ro"}],
	"/sys/fs/cgroup": ["cgroup", "cgroup", {"nosuid", "noexec", "nodev", "relatime", "ro"}],
}

# Destination: name of the copy that the host makes with CopyFileRequest.
copies := {
	"/etc/hosts": "hosts", "/etc/hostname": "hostname", "/etc/resolv.conf": "resolv.conf",
	"/dev/termination-log": "termination-log", "/etc/sealgate": "sealgate", "/model": "model",
}

is_allowed_mount(mount) if {
	options := as_set(mount.options) - {"nsdelegate", "memory_recursiveprot"}
	[mount.type_, mount.source, options] == kernel_mounts[mount.destination]
}

is_allowed_mount(mount) if {
	mount.type_ == "bind"
	"rbind" in mount.options
	every option in mount.options { option in {"rbind", "rprivate", "ro", "rw", "nosuid", "nodev", "noexec"} }
	is_allowed_source(mount.destination, mount.source)
}

is_allowed_source(destination, source) if {
	regex.match(concat("", ["^", shared, "/", id, "-[0-9a-f]{16}-[a-z.-]+$"]), source)
	endswith(source, concat("", ["-", copies[destination]]))
}

is_allowed_source(destination, source) if [role, source] == ["server", in_memory(memory[destination])]

is_allowed_source(destination, source) if {
	[role, destination, source] == ["server", "/sys/kernel/config", "/sys/kernel/config"]
}

is_allowed_source(destination, source) if {
	[role, destination, source] == ["pause", "/dev/shm", "/run/kata-containers/sandbox/shm"]
}

in_memory(volume) := concat("/", ["/run/kata-containers/sandbox/ephemeral", volume])

default storages_ok := false

storages_ok if {
	others := [storage | some storage in input.storages; storage.driver != "image_guest_pull"]
	count(others) == count(volumes[role])
	{storage.mount_point | some storage in others} == volumes[role]
	every other in others {
		sets_only(other, {"driver", "source", "fstype", "mount_point"})
		[other.driver, other.source, other.fstype] == ["ephemeral", "tmpfs", "tmpfs"]
	}
}

volumes := {"pause": set(), "server": {in_memory(volume) | some volume in memory}}

# --- Files from the host: data only. Links are those of a Kubernetes volume, and lead only down.

shared := "/run/kata-containers/shared/containers"

CopyFileRequest if {
	regex.match(concat("", ["^", shared, "/[0-9a-f]{64}-[0-9a-f]{16}-[a-z.-]+(/[^/]+)*$"]), input.path)
	not regex.match("/\\.\\.?(/|$)", input.path)
	is_data
}

is_data if input.file_type == "Directory"

is_data if {
	input.file_type == "Regular"
	bits.and(input.file_mode, 3657) == 0 # 0o7111: not executable, not set-id
}

is_data if {
	input.file_type == "Symlink"
	regex.match(concat("", ["^", shared, "/[^/]+/[^/]+$"]), input.path)
	regex.match("^\\.\\.([0-9][0-9_.]*|data/[A-Za-z0-9][A-Za-z0-9._-]*)$", input.symlink_target)
}

# --- Devices: GPUs, whose number the server attests, and a disk for the image if `pins` has one.

default devices_ok := false

devices_ok if {
	every device in input.devices { is_allowed_device(device) }
	every node in oci.Linux.Devices {
		[node.Path, node.Type, node.UID] == ["/dev/trusted_store", "b", 0]
		node.GID in {0, 6}
		bits.and(node.FileMode, 7) == 0

		# Through this entry the agent replaces the host's device number with the disk's.
		node.Path in {each.container_path | some each in input.devices}
	}
	count(oci.Linux.Devices) <= 1
}

is_allowed_device(device) if {
	[role, device.type_, device.vm_path] == ["server", "vfio-pci-gk", ""]
	regex.match("^/dev/vfio/(devices/vfio)?[0-9]+$", device.container_path)
	every option in device.options { regex.match("^[0-9a-fA-F:.]+=[0-9a-fA-F/]+$", option) }
}

is_allowed_device(device) if {
	[role, pins.image_disk, device.container_path] == ["server", true, "/dev/trusted_store"]
	device.type_ in {"blk", "scsi"}
}

default annotations_ok := false

annotations_ok if {
	kinds := {"pause": "pod_sandbox", "server": "pod_container"}
	oci.Annotations["io.katacontainers.pkg.oci.container_type"] == kinds[role]
	every key, value in oci.Annotations { is_allowed_annotation(key, value) }
}

is_allowed_annotation(key, value) if startswith(key, "io.kubernetes.cri.")

is_allowed_annotation(key, value) if {
	key in {
		"io.katacontainers.pkg.oci.bundle_path", "io.katacontainers.pkg.oci.container_type",
		"nerdctl/network-namespace",
	}
}

# Any other CDI name could bring the guest's own mounts and hooks.
is_allowed_annotation(key, value) if {
	regex.match("^cdi\\.k8s\\.io/vfio[0-9]+$", key)
	regex.match("^nvidia\\.com/gpu=[0-9]+$", value)
}

# --- Everything else. A seccomp filter is refused too: it could make setuid succeed and do nothing.

default isolation_ok := false

isolation_ok if {
	linux := oci.Linux
	sets_only(linux, {"CgroupsPath", "Devices", "MaskedPaths", "Namespaces", "ReadonlyPaths", "Resources", "Sysctl"})
	sets_only(linux.Resources, {"CPU", "Memory", "HugepageLimits"})
	not contains(linux.CgroupsPath, "..")
	every namespace in linux.Namespaces { namespace.Path == "" }
	{each.Type | some each in linux.Namespaces} - {"cgroup"} in [{"ipc", "uts", "mount"}, {"ipc", "uts", "mnt"}]
	as_set(linux.ReadonlyPaths) == {"/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger"}
	"/proc/kcore" in linux.MaskedPaths

	# A masked file reads as empty, so the host must not choose which.
	every path in linux.MaskedPaths { is_maskable(path) }
	sysctls := {name | some name, _ in linux.Sysctl}
	count(sysctls - {"net.ipv4.ip_unprivileged_port_start", "net.ipv4.ping_group_range"}) == 0
}

is_maskable(path) if {
	regex.match("^/proc/(acpi|asound|interrupts|kcore|keys|latency_stats|sched_debug|scsi|timer_(list|stats))$", path)
}

is_maskable(path) if {
	regex.match("^/sys/(firmware|devices/(virtual/powercap|system/cpu/cpu[0-9]+/thermal_throttle))$", path)
}

# Refuses hooks and shared namespaces, and whatever field a later agent adds.
default fields_ok := false

fields_ok if {
	sets_only(input, {
		"container_id", "exec_id", "OCI", "storages", "devices", "stdin_port", "stdout_port", "stderr_port",
	})
	sets_only(oci, {"Version", "Process", "Root", "Hostname", "Mounts", "Annotations", "Linux"})
}

# --- The network. The engine is on loopback, which the host must not rename, shadow or route.

UpdateInterfaceRequest if {
	is_other_interface(input.interface.name)
	regex.match("^([0-9a-fA-F]{2}:){5}[0-9a-fA-F]{2}$", input.interface.hwAddr)
	input.interface.hwAddr != "00:00:00:00:00:00"
	input.interface.raw_flags in {0, 128} # IFF_NOARP
	every each in input.interface.IPAddresses { not is_loopback(each.address) }
}

UpdateRoutesRequest if {
	every route in input.routes.Routes {
		is_other_interface(route.device)
		every address in [route.dest, route.source, route.gateway] { not is_loopback(address) }
	}
}

AddARPNeighborsRequest if {
	every neighbor in input.neighbors.ARPNeighbors {
		is_other_interface(neighbor.device)
		neighbor.toIPAddress.address != ""
		not is_loopback(neighbor.toIPAddress.address)
	}
}

# The kernel ends a name at a NUL, and NCCL takes every name that starts with "lo".
is_other_interface(name) if {
	regex.match("^[A-Za-z0-9][A-Za-z0-9._-]{0,14}$", name)
	not startswith(name, "lo")
}

is_loopback(address) if regex.match("^(127\\.|[0:]+:0*1(/|$))", address)

as_set(items) := {item | some item in items}

sets_only(fields, names) if {
	every name, value in fields { is_known_or_unset(name, value, names) }
}

is_known_or_unset(name, value, names) if name in names

is_known_or_unset(name, value, names) if value in {null, false, 0}

is_known_or_unset(name, value, names) if count(value) == 0
