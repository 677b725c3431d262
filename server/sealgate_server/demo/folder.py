"""The demo's folder. Each run starts afresh, and removes only what a run before it made."""

import fcntl
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from sealgate.errors import InputError, SealgateError
from sealgate_server.deployment import Layout

_MARKER = ".sealgate-demo"


@dataclass(frozen=True)
class DemoFolder:
    root: Path

    @property
    def layout(self) -> Layout:
        return Layout(self.root / "deployment")

    @property
    def summary(self) -> Path:
        return self.root / "demo.json"

    @property
    def client_policy(self) -> Path:
        return self.root / "client-policy.toml"

    def output_of(self, process: str) -> Path:
        return self.root / f"{process}.out"

    @property
    def _files(self) -> list[Path]:
        return [self.summary, self.client_policy, self.output_of("broker"), self.output_of("server")]

    @contextmanager
    def claimed(self) -> Iterator[None]:
        marker = self.root / _MARKER
        if self.root.exists() and not self.root.is_dir():
            raise InputError(f"{self.root} is not a folder", next_step="Give --dir a new folder.")
        taken = [path for path in (self.layout.root, *self._files) if path.exists()]
        if taken and not marker.exists():
            raise InputError(f"{taken[0]} exists, and no demo made it", next_step="Give --dir a new folder.")
        self.root.mkdir(parents=True, exist_ok=True)
        with marker.open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise SealgateError(
                    f"a demo is already running in {self.root}", next_step="Stop it, or pass another --dir."
                ) from None
            for path in self._files:
                path.unlink(missing_ok=True)
            if self.layout.root.exists():
                shutil.rmtree(self.layout.root)
            yield
