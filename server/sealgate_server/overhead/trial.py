"""Puts one load on a server, once."""

import asyncio
import itertools
import math
import random
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from sealgate_server.overhead.endpoint import Endpoint, Prompt, RequestFailed
from sealgate_server.overhead.occupancy import Mark, Occupancy
from sealgate_server.overhead.result import Load, Request, Trial

PromptMaker = Callable[[Load, int], Prompt]


def arrivals(rate: float, count: int) -> list[float]:
    """A Poisson process with exactly this mean rate. It is the same in every run, so that runs compare."""
    chance = random.Random(count)
    return [0, *sorted(chance.uniform(0, count / rate) for _ in range(count - 1))]


class TrialRun:
    def __init__(
        self, endpoint: Endpoint, prompts: PromptMaker, load: Load, count: int, advance: Callable[[], None]
    ) -> None:
        self.last_failure: RequestFailed | None = None
        self._endpoint = endpoint
        self._prompts = prompts
        self._load = load
        self._count = count
        self._advance = advance
        self._waiting = iter(range(count))
        self._occupancy = Occupancy()
        self._requests: list[Request] = []
        self._failures: Counter[str] = Counter()
        self._finished = asyncio.Event()
        self._callers_seconds = 0.0  # with staggered callers, the mean time that each spent on the trial
        self._began = self._ended = time.perf_counter()
        self._cpu_began = time.thread_time()

    async def run(self, *, staggered: bool) -> None:
        callers = self._load.concurrency or 1
        async with asyncio.TaskGroup() as group:
            if self._load.rate:
                # No request waits for another, and each is timed from when it was due: a server that
                # stalls is charged for every request that it kept waiting.
                for index, offset in enumerate(arrivals(self._load.rate, self._count)):
                    while (early := self._began + offset - time.perf_counter()) > 0:
                        await asyncio.sleep(max(early, 0.001))
                    group.create_task(self._measure(index, due=self._began + offset))
            elif staggered and callers > 1:
                tasks = [group.create_task(self._steady_caller(each, callers)) for each in range(callers)]
                await self._finished.wait()
                for task in tasks:
                    task.cancel()
            else:
                for _ in range(callers):
                    group.create_task(self._caller())

    def trial(self) -> Trial:
        """What has finished so far."""
        elapsed = max(1e-6, time.perf_counter() - self._began)
        return Trial(
            load=self._load,
            seconds=max(1e-6, round(self._callers_seconds or self._ended - self._began, 6)),
            requests=tuple(sorted(self._requests, key=lambda request: request.start)),
            failures=self._failures,
            client_cpu=min(1, round((time.thread_time() - self._cpu_began) / elapsed, 2)),
            interrupted=not self._finished.is_set(),
        )

    async def _caller(self) -> None:
        for index in self._waiting:
            await self._measure(index)

    async def _steady_caller(self, number: int, callers: int) -> None:
        """Out of step with the others, as real callers are. It keeps up its load until all are done."""
        lead_in = self._prompts(self._load, number)
        await self._unmeasured(
            replace(lead_in, output_tokens=math.ceil(lead_in.output_tokens * (number + 1) / callers))
        )
        for index in self._waiting:
            began = time.perf_counter()
            await self._measure(index)
            self._callers_seconds += (time.perf_counter() - began) / callers
        for index in itertools.count(number):
            if self._finished.is_set() or not await self._unmeasured(self._prompts(self._load, index)):
                return

    async def _unmeasured(self, prompt: Prompt) -> bool:
        self._occupancy.enter(time.perf_counter())
        try:
            with suppress(RequestFailed):
                return bool(await self._endpoint.generate(prompt))
            return False
        finally:
            self._occupancy.leave(time.perf_counter())

    async def _measure(self, index: int, due: float | None = None) -> None:
        def on_first_token(now: float) -> None:
            marks.append(self._occupancy.mark(now))

        prompt = self._prompts(self._load, index)
        marks: list[Mark] = [self._occupancy.enter(time.perf_counter())]
        try:
            answer = await self._endpoint.generate(prompt, on_first_token)
        except RequestFailed as failure:
            self._failures[failure.cause] += 1
            self.last_failure = failure
        else:
            sent, first_token = marks
            began = due or sent.time
            request = Request(
                start=round(began - self._began, 6),
                ttft=round(first_token.time - began, 6),
                latency=round(answer.ended_at - began, 6),
                input_tokens=answer.input_tokens,
                cached_tokens=answer.cached_tokens,
                output_tokens=answer.output_tokens,
                prefill_concurrency=first_token.mean_since(sent),
                decode_concurrency=self._occupancy.mark(time.perf_counter()).mean_since(first_token),
            )
            self._requests.append(request)
        finally:
            self._ended = self._occupancy.leave(time.perf_counter()).time
        self._advance()
        if len(self._requests) + self._failures.total() == self._count:
            self._finished.set()
