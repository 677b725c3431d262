"""What the server will state as unsafe, and the policy would have to allow."""

from collections.abc import Iterator
from pathlib import Path

from sealgate.policy.template import assignment
from sealgate_server.boot.identity import unsafe_settings
from sealgate_server.doctor.findings import Finding, Subject, ok, warning

SWAPS = Path("/proc/swaps")


def swap(subject: Subject) -> Iterator[Finding]:
    areas = SWAPS.read_text(errors="replace").splitlines()[1:] if SWAPS.exists() else []
    if names := ", ".join(area.split()[0] for area in areas):
        yield warning(
            f"it is on ({names}), so weights and prompts can reach a disk",
            "Run `swapoff -a` in the VM, and remove swap from /etc/fstab.",
        )
    else:
        yield ok("it is off")


def unsafe(subject: Subject) -> Iterator[Finding]:
    settings = unsafe_settings(subject.server)
    for name, value in settings.items():
        yield warning(
            f"{name} can expose weights or prompts",
            f"Remove it, or allow it in the rule's [allow.unsafe]: {assignment(name, value)}",
        )
    if not settings:
        yield ok("the policy has no unsafe setting to allow")
