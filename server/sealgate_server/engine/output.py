"""What may be said about the engine's output. The operator reads our errors, and must not read the model."""

import builtins
import re
from collections import deque

from sealgate.errors import SealgateError, printable
from sealgate_server.engine.launcher import OPENING_THE_MODEL, VOCABULARY

_QUOTED_LINES = 5
_MAX_LINE_BYTES = 4096
_COPY_WORKER = "using async D2H copy worker"
_BUILT_IN_ERRORS = {name for name in vars(builtins) if name.endswith("Error")}
_UNKNOWN_CAUSE = "Run SGLang with the plain model and these settings, on a trusted machine."
# A pattern in the output, what it means, and the remedy.
_CAUSES = [
    (
        r"out of memory|Not enough memory|leave no GPU memory",
        "it ran out of memory",
        "Change engine.memory_fraction, lower the context length or graph sizes, or add GPUs.",
    ),
    (
        r"greater than the derived context_length",
        "the context length is more than the model has",
        "Lower or remove engine.context_length.",
    ),
    (
        r"architectures .* are not supported|has no SGlang implementation|not recognize this arch",
        "this SGLang does not know the model's architecture",
        "Use a newer SGLang.",
    ),
    (
        r"invalid device ordinal|No CUDA GPUs|no NVIDIA driver|system not yet initialized",
        "a GPU is missing or not ready",
        "Run nvidia-smi as the engine's user, and check engine.tensor_parallel and engine.data_parallel.",
    ),
    (r"No space left on device", "/dev/shm is full", "Give /dev/shm more room."),
    (
        r"Permission denied|Read-only file system",
        "it may not use one of its files",
        "Let the engine's user read SGLang's whole installation.",
    ),
]


class StartupOutput:
    """Keeps lines from before the model was opened, and after that only which known phrases occurred."""

    def __init__(self) -> None:
        self.copy_worker_started = False
        self.vocabulary: int | None = None
        self._partial = b""
        self._model_opened = False
        self._quotable: deque[str] = deque(maxlen=_QUOTED_LINES)
        self._exception: str | None = None
        self._cause: tuple[str, str] | None = None

    def feed(self, data: bytes) -> None:
        *lines, partial = (self._partial + data).split(b"\n")
        self._partial = partial[:_MAX_LINE_BYTES]
        for line in lines:
            self._read(line[:_MAX_LINE_BYTES].decode(errors="replace").strip())

    def _read(self, line: str) -> None:
        self._model_opened |= OPENING_THE_MODEL in line
        if not self._model_opened:
            self._quotable.extend([printable(line)] if line else [])
            return
        self.copy_worker_started |= _COPY_WORKER in line
        if size := re.match(rf"{VOCABULARY}(\d+)", line):
            self.vocabulary = int(size[1])
        if (name := line.partition(":")[0]) in _BUILT_IN_ERRORS:
            self._exception = name
        if "Error" in line:  # warnings use some of the same phrases
            causes = ((cause, remedy) for pattern, cause, remedy in _CAUSES if re.search(pattern, line))
            self._cause = next(causes, self._cause)

    def error(self, what_happened: str) -> SealgateError:
        if not self._model_opened:
            return SealgateError(
                "\n    ".join([f"{what_happened}, before it opened the model", *self._quotable]),
                next_step="Check the [engine] settings and SGLang's installation.",
            )
        cause, remedy = self._cause or (self._exception, _UNKNOWN_CAUSE)
        reason = f": {cause}" if cause else ""
        return SealgateError(
            f"{what_happened}{reason} (its output is withheld, as it can quote the model)", next_step=remedy
        )
