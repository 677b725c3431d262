"""The locked environment in which SGLang runs on a CPU."""

import fcntl
import hashlib
import os
import platform
import shutil
import stat
import subprocess
import sys
from importlib import resources
from pathlib import Path

from uv import find_uv_bin

from sealgate.documents.files import write_file
from sealgate.errors import SealgateError

_PROJECT_FILES = ("pyproject.toml", "uv.lock")
_STAND_IN = "sgl_kernel.py"
_COMPLETE = "complete"  # written last, since a virtual environment cannot be built elsewhere and moved
_PYTHON_MINORS = range(11, 14)
_MINIMUM_GLIBC = (2, 34)
_NEEDED_BYTES = 7 << 30
# These say how to download. uv's other variables could change what is installed, or where.
_UV_DOWNLOAD_VARIABLES = {
    "UV_CACHE_DIR",
    "UV_CONCURRENT_DOWNLOADS",
    "UV_HTTP_RETRIES",
    "UV_HTTP_TIMEOUT",
    "UV_NATIVE_TLS",
    "UV_OFFLINE",
    "UV_PYTHON_DOWNLOADS",
    "UV_PYTHON_INSTALL_MIRROR",
    "UV_SYSTEM_CERTS",
}


def cache_folder() -> Path:
    if chosen := os.environ.get("SEALGATE_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    shared = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (shared if shared.is_absolute() else Path.home() / ".cache") / "sealgate"


def _shipped(name: str) -> bytes:
    return (resources.files("sealgate_server.engine") / "cpu" / name).read_bytes()


def _environment_folder() -> Path:
    digest = hashlib.sha256(b"\0".join(_shipped(name) for name in (*_PROJECT_FILES, _STAND_IN)))
    return cache_folder() / f"cpu-engine-{digest.hexdigest()[:16]}"


def cpu_interpreter() -> Path:
    """Where the CPU engine's interpreter is, or will be."""
    return _environment_folder() / ".venv" / "bin" / "python"


def cpu_engine_is_installed() -> bool:
    return (_environment_folder() / _COMPLETE).exists() and cpu_interpreter().exists()


def install_cpu_engine() -> Path:
    """Build the environment unless it is there, with progress on standard error. Returns its interpreter."""
    if cpu_engine_is_installed():
        return cpu_interpreter()
    _check_platform()
    folder = _environment_folder()
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with folder.with_suffix(".lock").open("a") as lock:
            _acquire(lock.fileno())
            if not cpu_engine_is_installed():
                _build(folder, lock.fileno())
    except OSError as error:
        raise SealgateError(
            f"cannot install the CPU engine in {folder}: {error.strerror}",
            next_step="Set SEALGATE_CACHE_DIR to a folder that you can write to.",
        ) from None
    return cpu_interpreter()


def _check_platform() -> None:
    library, version = platform.libc_ver()
    found = f"{platform.machine()} {platform.system()} {library} {version}".strip()
    usable = (platform.system(), platform.machine(), library) == ("Linux", "x86_64", "glibc")
    if not usable or tuple(map(int, version.split(".")[:2])) < _MINIMUM_GLIBC:
        raise SealgateError(
            f"the CPU engine needs x86-64 Linux with glibc 2.34 or later, and this is {found}",
            next_step="Use Ubuntu 22.04, Debian 12 or later, or give the URL of a running engine.",
        )


def _progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _acquire(lock: int) -> None:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        _progress("Waiting for another installation of the CPU engine.")
        fcntl.flock(lock, fcntl.LOCK_EX)


def _build(folder: Path, lock: int) -> None:
    if folder.exists():
        shutil.rmtree(folder)
    if (free := shutil.disk_usage(folder.parent).free) < _NEEDED_BYTES:
        raise SealgateError(
            f"the CPU engine needs {_NEEDED_BYTES >> 30} GiB in {folder.parent}, "
            f"which has {free / 2**30:.1f} GiB free",
            next_step="Make room, or set SEALGATE_CACHE_DIR and UV_CACHE_DIR to folders on a larger disk.",
        )
    folder.mkdir()
    folder.chmod(0o755)  # the engine may run as another user
    for name in _PROJECT_FILES:
        (folder / name).write_bytes(_shipped(name))
    _progress(f"Installing SGLang for the CPU in {folder}. This takes some minutes, once.")
    _sync(folder, lock)
    [packages] = folder.glob(".venv/lib/python*/site-packages")
    (packages / _STAND_IN).write_bytes(_shipped(_STAND_IN))
    (packages / _STAND_IN).chmod(0o644)
    write_file(folder / _COMPLETE, b"")


def _sync(folder: Path, lock: int) -> None:
    environment = {
        name: value
        for name, value in os.environ.items()
        if name in _UV_DOWNLOAD_VARIABLES or not name.startswith(("UV_", "PYTHON", "VIRTUAL_ENV", "CONDA_"))
    }
    options = ["--frozen", "--no-config", "--no-install-project", "--compile-bytecode"]
    done = subprocess.run(
        [find_uv_bin(), "sync", *options, "--python", _base_python(folder)],
        cwd=folder,
        env=environment | {"UV_PYTHON_INSTALL_DIR": str(folder / "python")},
        stdin=subprocess.DEVNULL,
        stdout=2,
        pass_fds=[lock],  # should we be killed, the next installation still waits for this uv
        umask=0o022,
    )
    if done.returncode:
        raise SealgateError(
            f"uv could not install the CPU engine (exit status {done.returncode})",
            next_step="Mend what uv reported above and try again; finished downloads are kept.",
        )


def open_to_all(path: Path) -> bool:
    """Whether every user may enter or run `path` and each folder above it."""
    real = path.resolve()
    return real.exists() and all(part.stat().st_mode & stat.S_IXOTH for part in (real, *real.parents))


def _base_python(folder: Path) -> str:
    """Ours, unless SGLang has no wheel for it or it alone would shut the engine's user out."""
    ours = [Path(sys.executable).resolve()] if sys.version_info.minor in _PYTHON_MINORS else []
    system = [Path(f"/usr/bin/python3.{minor}") for minor in reversed(_PYTHON_MINORS)]
    shared = list(filter(open_to_all, ours + system)) if open_to_all(folder) else []
    if found := shared or ours:
        return str(found[0])
    return f">=3.{_PYTHON_MINORS.start},<3.{_PYTHON_MINORS.stop}"  # uv finds or downloads one
