"""The baseline file, and what a comparison with it is worth."""

from typing import Literal

from sealgate.errors import InputError
from sealgate_server.config.overhead import OverheadConfig
from sealgate_server.overhead.expectation import Expectation
from sealgate_server.overhead.result import load_result
from sealgate_server.overhead.setup import Difference, Setup, differences, unchecked

# Only "cc" and "approximate" are measurements of confidential computing.
Basis = Literal["cc", "approximate", "simulated", "cpu", "unknown"]

_NEXT_STEP = "Record one with `sealgate bench run --preset baseline` against `sealgate baseline`."


class Baseline:
    def __init__(self, config: OverheadConfig) -> None:
        result = load_result(config.baseline)
        if result.setup.cc == "on":
            raise InputError(
                f"{config.baseline} was run with CC on, so it is no baseline", next_step=_NEXT_STEP
            )
        if not any(trial.requests for trial in result.whole_trials()):
            raise InputError(f"{config.baseline} holds no finished trial", next_step=_NEXT_STEP)
        self.setup, self.expectation = result.setup, Expectation(result)
        self._stated, self._allowed = result.stated, set(config.allow_different)

    def mismatches(self, server: Setup) -> list[Difference]:
        found = differences(self.setup, server)
        return [each for each in found if not self._allowed & {each.field, each.field.partition(".")[0]}]

    def basis(self, server: Setup) -> Basis:
        if "simulated" in (self.setup.cc, server.cc):
            return "simulated"
        if self.setup.is_on_cpu() or server.is_on_cpu():
            return "cpu"
        if self.setup.why_not_cc("off") or server.why_not_cc("on"):
            return "unknown"
        doubts = self._stated or differences(self.setup, server) or unchecked(self.setup, server)
        return "approximate" if doubts else "cc"
