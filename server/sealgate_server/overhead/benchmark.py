"""A whole run: find out what the server is, warm it up, and measure each load several times."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Protocol

from sealgate.errors import InputError, SealgateError
from sealgate_server.overhead.discovery import discover, with_stated
from sealgate_server.overhead.endpoint import Endpoint, Prompt, RequestFailed
from sealgate_server.overhead.filler import calibrate
from sealgate_server.overhead.own_prompts import OwnPrompts
from sealgate_server.overhead.result import Load, Result
from sealgate_server.overhead.trial import PromptMaker, TrialRun
from sealgate_server.overhead.workload import Workload

_WARM_UP_TOKENS = 8


class Progress(Protocol):
    def note(self, text: str) -> None: ...

    def begin(self, label: str, total_requests: int) -> None: ...

    def advance(self) -> None: ...


@dataclass
class Benchmark:
    workload: Workload
    progress: Progress
    save: Callable[[Result], None]  # called after each trial, also after one that is interrupted
    model: str | None = None
    own_prompts: OwnPrompts | None = None
    stated: Mapping[str, object] = field(default_factory=dict)

    async def run(self, endpoint: Endpoint) -> None:
        workload = self.workload
        loads = workload.loads(own_prompts=self.own_prompts is not None)
        setup, stated = with_stated(await discover(endpoint, self.model), self.stated)
        result = Result(
            started_at=datetime.now(UTC).replace(microsecond=0),
            setup=setup,
            stated=stated,
            prompts=self.own_prompts.digest if self.own_prompts else None,
            staggered=workload.staggered,
            trials=(),
        )
        self.progress.note("Calibrating and warming up")
        prompts = await self._prompt_maker(endpoint)
        loads = await self._possible(endpoint, prompts, loads)
        total = workload.repeats * sum(map(workload.requests_for, loads))
        # Each repeat goes through all loads, so that drift in the machine shows as spread between repeats.
        for repeat in range(workload.repeats):
            for load in loads:
                self.progress.begin(f"Repeat {repeat + 1} of {workload.repeats}: {load}", total)
                await _warm_up(endpoint, prompts, load, first=not repeat)
                run = TrialRun(endpoint, prompts, load, workload.requests_for(load), self.progress.advance)
                try:
                    await run.run(staggered=workload.staggered)
                finally:
                    trials = (*result.trials, trial := run.trial())
                    complete = len(trials) == workload.repeats * len(loads) and not trial.interrupted
                    self.save(result := result.model_copy(update={"trials": trials, "complete": complete}))
                if not trial.requests:
                    raise SealgateError(f"every request failed at {load}: {run.last_failure}")

    async def _prompt_maker(self, endpoint: Endpoint) -> PromptMaker:
        filler = await calibrate(endpoint)
        if "ignore_eos" not in endpoint.extensions:
            self.progress.note("The server refuses ignore_eos, so answers may be shorter than asked.")
        if self.own_prompts:
            return self.own_prompts.prompt
        if not filler.exact:
            self.progress.note(
                "The server splits common words and takes no token ids: lengths are approximate."
            )
        return filler.prompt

    async def _possible(self, endpoint: Endpoint, prompts: PromptMaker, loads: list[Load]) -> list[Load]:
        """Tries each length in full, so that one that does not fit fails now and not in an hour."""
        for tokens, load in {load.input_tokens: load for load in reversed(loads)}.items():
            try:
                await endpoint.generate(prompts(load, 0))
            except (RequestFailed, InputError) as error:
                if isinstance(error, RequestFailed) and not error.refused:
                    raise
                loads = [each for each in loads if each.input_tokens != tokens]
                if not (self.workload.token_budget and loads):
                    raise InputError(f"cannot send {load.lengths()}: {error}") from None
                self.progress.note(f"Leaving out {load.lengths()}: {error}")
        return loads


async def _warm_up(endpoint: Endpoint, prompts: PromptMaker, load: Load, *, first: bool) -> None:
    """Opens the connections. The first time, the engine also compiles for this batch size and length."""

    def short(prompt: Prompt) -> Prompt:
        return replace(prompt, output_tokens=min(prompt.output_tokens, _WARM_UP_TOKENS))

    requests = [
        endpoint.generate(short(prompts(load, index))) if first else endpoint.get("/v1/models")
        for index in range(load.concurrency or 1)
    ]
    await asyncio.gather(*requests, return_exceptions=True)  # the trial will count what fails
