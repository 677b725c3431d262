"""What the self-test learns about the model, for the gateway to hold requests to."""

from dataclasses import dataclass
from typing import NamedTuple

from sealgate_server.status import Upstream


class ModelLimits(NamedTuple):
    vocabulary: int  # token ids are below this
    input_tokens: int
    embedding: bool


@dataclass(frozen=True)
class ProbedUpstream(Upstream):
    limits: ModelLimits


def limits_of(upstream: Upstream) -> ModelLimits | None:
    """Nothing is known of an engine that was given by URL."""
    return upstream.limits if isinstance(upstream, ProbedUpstream) else None
