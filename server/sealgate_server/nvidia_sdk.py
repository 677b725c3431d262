"""The locked environment in which NVIDIA's attestation SDK collects evidence."""

from pathlib import Path

from sealgate.collect import sdk
from sealgate_server.environments import PROJECT_FILES, LockedEnvironment


def install_sdk(prefix: Path) -> Path:
    return LockedEnvironment(
        name="NVIDIA's attestation SDK",
        folder=prefix.expanduser().absolute() / sdk.FOLDER,
        project={name: sdk.shipped(name) for name in PROJECT_FILES},
        python_minors=range(11, 13),
        needed_bytes=1 << 28,
        setting="--prefix",
        announcement="Installing NVIDIA's attestation SDK in {folder}.",
    ).install()
