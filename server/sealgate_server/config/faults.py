"""The simulator's faults, for the command line, which must not wait for the simulator's imports."""

from typing import Literal

SimulatedFault = Literal[
    "cpu-debug",
    "tcb-outdated",
    "wrong-measurement",
    "gpu-cc-off",
    "gpu-devtools",
    "gpu-missing",
    "replay",
    "nras-down",
]
