"""Gets the programs that tests need and PyPI does not have, on Debian and Ubuntu.

Servers are unpacked into .tools, because installing their packages would start them as services.
"""

import ctypes.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

TOOLS = Path(__file__).resolve().parents[2] / ".tools"

# Program: (package, path in the package).
UNPACKED = {
    "prometheus": ("prometheus", "usr/bin/prometheus"),
    "promtool": ("promtool", "usr/bin/promtool"),
}


def packages_to_install():
    present = {
        "curl": shutil.which("curl"),
        "gcc": shutil.which("gcc"),
        "git": shutil.which("git"),
        "libc6-dev": Path("/usr/include/stdio.h").exists(),
        "fuse3": ctypes.util.find_library("fuse3"),
    }
    return [package for package, found in present.items() if not found]


def install(packages):
    as_root = [] if os.geteuid() == 0 else ["sudo"]
    print(f"Installing {', '.join(packages)} for the tests", file=sys.stderr)
    subprocess.run([*as_root, "apt-get", "update", "-qq"], check=True)
    subprocess.run(
        [*as_root, "apt-get", "install", "-y", "-qq", "--no-install-recommends", *packages], check=True
    )


def unpack(programs):
    """Needs no root: apt keeps its lists in a folder of ours."""
    (TOOLS / "bin").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        (Path(scratch) / "lists" / "partial").mkdir(parents=True)
        apt = ["apt-get", "-qq", "-o", f"Dir::State::Lists={scratch}/lists", "-o", f"Dir::Cache={scratch}"]
        apt += ["-o", "APT::Sandbox::User=root"]
        subprocess.run([*apt, "update"], check=True)
        for program in programs:
            package, path = UNPACKED[program]
            # Older releases ship promtool inside the prometheus package.
            if not (TOOLS / "root" / path).exists():
                print(f"Unpacking {package} into {TOOLS}", file=sys.stderr)
                subprocess.run([*apt, "download", package], cwd=scratch, check=True)
                (archive,) = Path(scratch).glob(f"{package}_*.deb")
                subprocess.run(["dpkg-deb", "-x", archive, TOOLS / "root"], check=True)
            (TOOLS / "bin" / program).symlink_to(Path("..", "root", path))


def main():
    search_path = os.pathsep.join([str(TOOLS / "bin"), os.environ.get("PATH", "")])
    programs = [program for program in UNPACKED if not shutil.which(program, path=search_path)]
    for step, wanted in ((install, packages_to_install()), (unpack, programs)):
        try:
            if wanted:
                step(wanted)
        except (OSError, subprocess.CalledProcessError) as error:
            print(f"Could not get {', '.join(wanted)}; their tests will skip: {error}", file=sys.stderr)


if __name__ == "__main__":
    main()
