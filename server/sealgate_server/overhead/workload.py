"""What a run asks of the server, and the presets."""

import math
from dataclasses import dataclass

from sealgate.errors import InputError
from sealgate_server.overhead.result import Load

MAX_TOKENS = 16 << 20
MAX_CONCURRENCY = 8192
MAX_RATE = 10_000
MAX_REQUESTS = 500_000  # in a run; the result file then stays readable

_FEWEST_REQUESTS = 4
_RATE_SECONDS = 30


@dataclass(frozen=True)
class Workload:
    input_tokens: tuple[int, ...]
    output_tokens: int
    concurrency: tuple[int, ...]
    rounds: int  # requests from each caller in a trial
    repeats: int
    rates: tuple[float, ...] = ()
    requests: int | None = None  # in each trial, in place of `rounds`
    staggered: bool = False
    # Makes it a survey: loads with more prompt tokens in flight than this are left out, and so are lengths
    # that the server does not take.
    token_budget: int | None = None

    def loads(self, *, own_prompts: bool) -> list[Load]:
        lengths = (
            [(None, None)] if own_prompts else [(each, self.output_tokens) for each in self.input_tokens]
        )
        pressures = [*((each, None) for each in self.concurrency), *((None, each) for each in self.rates)]
        loads = [
            Load(concurrency=concurrency, rate=rate, input_tokens=tokens_in, output_tokens=tokens_out)
            for tokens_in, tokens_out in lengths
            for concurrency, rate in pressures
            if (concurrency or 0) * (tokens_in or 0) <= (self.token_budget or math.inf)
        ]
        if (total := self.repeats * sum(map(self.requests_for, loads))) > MAX_REQUESTS:
            raise InputError(f"this run would send {total:,} requests, and the limit is {MAX_REQUESTS:,}")
        if self.requests and self.requests < (most := max(self.concurrency, default=0)):
            raise InputError(
                f"{self.requests} requests cannot keep {most} in flight", next_step="Raise --requests."
            )
        return loads

    def requests_for(self, load: Load) -> int:
        usual = math.ceil(load.rate * _RATE_SECONDS) if load.rate else self.rounds * (load.concurrency or 1)
        return self.requests or max(_FEWEST_REQUESTS, usual)


PRESETS = {
    "quick": Workload((256,), 64, (1, 4), rounds=2, repeats=3),
    "chat": Workload((1024,), 256, (1, 4, 16, 64), rounds=4, repeats=5),
    "long-context": Workload((32768,), 1024, (1, 2, 4, 8, 16), rounds=2, repeats=3),
    "baseline": Workload(
        (1, 128, 512, 1024, 2048, 4096, 8192, 16384, 32768),
        128,
        (1, 2, 4, 8, 16, 32, 64, 128),
        rounds=2,
        repeats=3,
        staggered=True,
        token_budget=256 << 10,
    ),
}
