"""Works through files in parallel, with shared progress, and stops at the first failure."""

import os
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Protocol, TypeVar

# Gets the bytes done and the total, from one worker thread at a time. What it raises ends the job.
Progress = Callable[[int, int], None]
Advance = Callable[[int], None]

_MAX_THREADS = 32


class _Sized(Protocol):
    @property
    def size(self) -> int: ...


_File = TypeVar("_File", bound=_Sized)
_Result = TypeVar("_Result")


class _Stopped(Exception):
    pass


def default_threads() -> int:
    if sys.platform == "linux":
        return min(len(os.sched_getaffinity(0)), _MAX_THREADS)
    return min(os.cpu_count() or 1, _MAX_THREADS)


def for_each_file(
    files: Sequence[_File],
    work: Callable[[_File, Advance], _Result],
    *,
    threads: int | None = None,
    progress: Progress | None = None,
) -> list[_Result]:
    """The results in the order of `files`. No worker is still running when this returns or raises."""
    total = sum(file.size for file in files)
    done = 0
    errors: list[BaseException] = []
    lock = threading.Lock()

    def advance(count: int) -> None:
        nonlocal done
        if errors:
            raise _Stopped
        if progress:
            with lock:
                done += count
                progress(done, total)

    def run(file: _File) -> _Result:
        try:
            advance(0)
            return work(file, advance)
        except BaseException as error:
            errors.append(error)
            raise

    # Largest first, so that no thread is left with a large file at the end.
    order = sorted(range(len(files)), key=lambda index: -files[index].size)
    with ThreadPoolExecutor(threads or default_threads(), "sealgate-model") as pool:
        try:
            futures = {index: pool.submit(run, files[index]) for index in order}
            # A wait without a timeout does not notice Ctrl-C on Windows.
            while wait(futures.values(), timeout=0.5).not_done:
                pass
        except BaseException as interruption:
            errors.append(interruption)
            raise
    if errors:
        raise errors[0]
    return [futures[index].result() for index in range(len(files))]
