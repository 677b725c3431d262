"""Files that exist only in memory. Linux only."""

import os
import sys

from sealgate.errors import SealgateError

# Left for the sockets, pipes and logs of the rest of the process.
_SPARE_DESCRIPTORS = 64


def write_all(descriptor: int, data: memoryview) -> None:
    while data:
        data = data[os.write(descriptor, data) :]


if sys.platform == "linux":
    import fcntl
    import resource

    def reserve(count: int) -> None:
        """Makes sure that `count` more descriptors can be open, raising the soft limit if need be."""
        needed = len(os.listdir("/proc/self/fd")) + count + _SPARE_DESCRIPTORS  # noqa: PTH208
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if needed > hard:
            raise SealgateError(
                f"unsealing this model needs {needed:,} open files, and the limit is {hard:,}",
                next_step="Raise it with `ulimit -n`, Docker's `--ulimit nofile` or systemd's `LimitNOFILE`.",
            )
        if needed > soft:
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft + needed, hard), hard))

    def create() -> int:
        return os.memfd_create("sealgate-model", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)

    def freeze(descriptor: int) -> None:
        """Forbids any change. The mode lets in any user who may look into a holder's /proc/PID/fd."""
        os.fchmod(descriptor, 0o444)
        os.lseek(descriptor, 0, os.SEEK_SET)
        seals = fcntl.F_SEAL_WRITE | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_SEAL
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, seals)

else:
    _NEEDS_LINUX = "unsealing into memory needs Linux"

    def reserve(count: int) -> None:
        raise SealgateError(_NEEDS_LINUX)

    def create() -> int:
        raise SealgateError(_NEEDS_LINUX)

    def freeze(descriptor: int) -> None:
        raise SealgateError(_NEEDS_LINUX)
