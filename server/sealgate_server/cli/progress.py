"""Progress of long steps, on standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from sealgate_server.cli.output import note

_SECONDS_BETWEEN_LINES = 30

_Report = Callable[[int, int], None]


def byte_progress(label: str) -> AbstractContextManager[_Report]:
    """Gives a `progress(done, total)` callback: a bar on a terminal, and a few plain lines otherwise."""
    return _bar(label) if sys.stderr.isatty() else _lines(label)


@contextmanager
def _bar(label: str) -> Iterator[_Report]:
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), DownloadColumn()
    bar = Progress(
        *columns,
        TimeRemainingColumn(elapsed_when_finished=True),
        console=Console(stderr=True),
        redirect_stdout=False,
    )
    task = bar.add_task(label, total=None)

    def report(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        # Not before there is work, so that a step that is refused at once leaves no empty bar.
        bar.start()

    try:
        yield report
    finally:
        if bar.live.is_started:
            bar.stop()


@contextmanager
def _lines(label: str) -> Iterator[_Report]:
    from rich.filesize import decimal

    last_line: float | None = None

    def report(done: int, total: int) -> None:
        nonlocal last_line
        now = time.monotonic()
        if last_line is None:
            note(f"{label} ({decimal(total)})")
        elif now - last_line >= _SECONDS_BETWEEN_LINES:
            note(f"{label}: {decimal(done)} of {decimal(total)}")
        else:
            return
        last_line = now

    yield report
