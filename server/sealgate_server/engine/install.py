"""The locked environment in which SGLang runs on a CPU."""

import hashlib
import os
import platform
from importlib import resources
from pathlib import Path

from sealgate.errors import SealgateError
from sealgate_server.environments import PROJECT_FILES, LockedEnvironment

_STAND_IN = "sgl_kernel.py"
_PYTHON_MINORS = range(11, 14)
_MINIMUM_GLIBC = (2, 34)
_NEEDED_BYTES = 7 << 30


def cache_folder() -> Path:
    if chosen := os.environ.get("SEALGATE_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    shared = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (shared if shared.is_absolute() else Path.home() / ".cache") / "sealgate"


def _shipped(name: str) -> bytes:
    return (resources.files("sealgate_server.engine") / "cpu" / name).read_bytes()


def _environment_folder() -> Path:
    digest = hashlib.sha256(b"\0".join(_shipped(name) for name in (*PROJECT_FILES, _STAND_IN)))
    return cache_folder() / f"cpu-engine-{digest.hexdigest()[:16]}"


def _environment() -> LockedEnvironment:
    return LockedEnvironment(
        name="the CPU engine",
        folder=_environment_folder(),
        project={name: _shipped(name) for name in PROJECT_FILES},
        modules={_STAND_IN: _shipped(_STAND_IN)},
        python_minors=_PYTHON_MINORS,
        needed_bytes=_NEEDED_BYTES,
        setting="SEALGATE_CACHE_DIR",
        announcement="Installing SGLang for the CPU in {folder}. This takes some minutes, once.",
    )


def cpu_interpreter() -> Path:
    """Where the CPU engine's interpreter is, or will be."""
    return _environment().interpreter


def cpu_engine_is_installed() -> bool:
    return _environment().is_installed()


def install_cpu_engine() -> Path:
    """Build the environment unless it is there, with progress on standard error. Returns its interpreter."""
    if not cpu_engine_is_installed():
        _check_platform()
    return _environment().install()


def _check_platform() -> None:
    library, version = platform.libc_ver()
    found = f"{platform.machine()} {platform.system()} {library} {version}".strip()
    usable = (platform.system(), platform.machine(), library) == ("Linux", "x86_64", "glibc")
    if not usable or tuple(map(int, version.split(".")[:2])) < _MINIMUM_GLIBC:
        raise SealgateError(
            f"the CPU engine needs x86-64 Linux with glibc 2.34 or later, and this is {found}",
            next_step="Use Ubuntu 22.04, Debian 12 or later, or give the URL of a running engine.",
        )
