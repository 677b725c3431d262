"""Replaying on all cores, in order, with a bounded amount of work in flight."""

import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from typing import TypeVar

from sealgate.audit.events import Replay
from sealgate.audit.replay import Case, Replayer
from sealgate.log.notes import VerifierKey
from sealgate.policy import Policy

_Item = TypeVar("_Item")
_Batch = list[tuple[_Item, Case | None]]

_CASES_PER_WORKER = 100  # fewer take less time than starting a process
_BATCH_CASES, _BATCH_ITEMS = 8, 256
_BATCHES_PER_WORKER = 3

_replayer: Callable[[Case], Replay]  # in a worker


def worker_count(cases: int) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores, cases // _CASES_PER_WORKER, 61))  # Windows allows no more


def _start_worker(broker_key: VerifierKey | None, policy: Policy | None) -> None:
    global _replayer
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _replayer = Replayer(broker_key, policy)


def _replay_all(cases: list[Case | None]) -> list[Replay | None]:
    return [_replayer(case) if case else None for case in cases]


def _batches(items: Iterable[tuple[_Item, Case | None]]) -> Iterator[_Batch[_Item]]:
    batch: _Batch[_Item] = []
    cases = 0
    for item, case in items:
        batch.append((item, case))
        cases += case is not None
        if cases == _BATCH_CASES or len(batch) == _BATCH_ITEMS:
            yield batch
            batch, cases = [], 0
    yield batch


def replayed(
    items: Iterable[tuple[_Item, Case | None]],
    broker_key: VerifierKey | None,
    policy: Policy | None,
    workers: int,
) -> Iterator[tuple[_Item, Replay | None]]:
    """Each item with the replay of its case, if it has one."""
    if workers == 1:
        replayer = Replayer(broker_key, policy)
        yield from ((item, replayer(case) if case else None) for item, case in items)
        return
    pending: deque[tuple[_Batch[_Item], Future[list[Replay | None]]]] = deque()

    def oldest() -> Iterable[tuple[_Item, Replay | None]]:
        batch, replays = pending.popleft()
        return zip((item for item, _ in batch), replays.result(), strict=True)

    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(workers, context, _start_worker, (broker_key, policy)) as pool:
        for batch in _batches(items):
            pending.append((batch, pool.submit(_replay_all, [case for _, case in batch])))
            if len(pending) > workers * _BATCHES_PER_WORKER:
                yield from oldest()
        while pending:
            yield from oldest()
