"""The ways in which a simulation can be made to go wrong."""

from sealgate.errors import InputError, printable

FAULTS = (
    "cpu-debug",
    "tcb-outdated",
    "wrong-measurement",
    "gpu-cc-off",
    "gpu-devtools",
    "gpu-missing",
    "replay",
    "nras-down",
)


def known_fault(fault: str | None) -> str | None:
    if fault is not None and fault not in FAULTS:
        raise InputError(f"unknown fault `{printable(fault)}`", next_step=f"Use one of: {', '.join(FAULTS)}.")
    return fault
