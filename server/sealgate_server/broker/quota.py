"""A bound on how much one customer can make the broker work, write and call the vendors."""

import asyncio
from collections import defaultdict

from sealgate.endorse.allowance import Allowance
from sealgate_server.config.broker import Limits

BYTES_PER_REQUEST = 128 << 10  # a larger one counts as several
_DAY = 86400


class Quota:
    def __init__(self, limits: Limits) -> None:
        log_bytes = limits.log_megabytes_per_day * 1_000_000
        self.requests = Allowance(burst=limits.burst, per_second=limits.requests_per_second)
        self.log_bytes = Allowance(burst=log_bytes, per_second=log_bytes / _DAY)
        # The rest wait, and leave the broker's other threads to other customers.
        self.turns: dict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(limits.at_once))
