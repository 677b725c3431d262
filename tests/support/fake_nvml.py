"""Builds the stand-ins for NVML and NSCQ, and writes the files that they answer from."""

import subprocess
from pathlib import Path

from tests.support import needs

ARCHITECTURES = {"hopper": 9, "blackwell": 10}


def build(folder):
    """The library's path. Put `folder` in LD_LIBRARY_PATH, and a FakeGpus folder in FAKE_NVML_DIR."""
    library = folder / "libnvidia-ml.so.1"
    source = Path(__file__).with_suffix(".c")
    subprocess.run([needs.program("gcc"), "-shared", "-fPIC", "-Wall", "-o", library, source], check=True)
    return library


def build_nscq(folder):
    """NVIDIA's SDK asks the linker for this library, so it needs its usual names."""
    options = ["-shared", "-fPIC", "-Wall", "-Wl,-soname,libnvidia-nscq.so.2"]
    source = Path(__file__).with_name("fake_nscq.c")
    subprocess.run([needs.program("gcc"), *options, "-o", folder / "libnvidia-nscq.so.2", source], check=True)
    (folder / "libnvidia-nscq.so").symlink_to("libnvidia-nscq.so.2")


class FakeGpus:
    def __init__(self, folder):
        self.folder = folder

    def install(self, evidence):
        """Be the machine that gave this GpuEvidence."""
        self.set(count=len(evidence.devices), **dict(evidence.state))
        for index, device in enumerate(evidence.devices):
            self.set(**{f"arch-{index}": ARCHITECTURES[evidence.arch]})
            (self.folder / f"report-{index}").write_bytes(device.report)
            (self.folder / f"chain-{index}").write_bytes(device.certificates)
        for index, device in enumerate(evidence.switches or ()):
            (self.folder / f"switch-report-{index}").write_bytes(device.report)
            (self.folder / f"switch-chain-{index}").write_bytes(device.certificates)

    def set(self, **numbers):
        """Set a state field, `count`, `ready`, `arch-N`, or the error that a named function returns."""
        for name, number in numbers.items():
            (self.folder / name).write_text(str(number))

    @property
    def ready(self):
        path = self.folder / "ready"
        return path.exists() and path.read_text() == "1"

    @property
    def calls(self):
        return (self.folder / "calls").read_text().split()
