"""What can be told of the Kata agent's policy in some init-data, without evaluating it.

The operator supplies the init-data, and Rego can hide any rule. So only the Helm chart's own rules, byte for
byte, are said to forbid anything.
"""

import hashlib
import json
import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, StrictBool

from sealgate.documents.model import Document

POLICY_FILE = "policy.rego"

# One `chart_fingerprint` for each revision of the chart's policy. Owners keep running older ones.
_CHART_FINGERPRINTS = frozenset({"678f7792b8c3123ee15e5dbe8ec1a3d8e05975db9f891c8460210d455a217fd9"})
_OPEN_DOOR = re.compile(
    r"(?m)^(default +)?(ExecProcessRequest|SetPolicyRequest|AllowRequestsFailingPolicy) *:?= *true *$"
)


@dataclass(frozen=True)
class Container:
    image: str
    command: tuple[str, ...]
    env: tuple[str, ...]


@dataclass(frozen=True)
class AgentPolicy:
    origin: Literal["chart", "other", "none"]
    exec: Literal["forbidden", "allowed", "unknown"]
    containers: tuple[Container, ...] = ()  # of another origin: only what its data claims
    unsafe_settings: tuple[str, ...] = ()
    image_disk: bool = False


class _Choices(Document):
    """The pins that come from the chart's values."""

    image: Annotated[str, Field(pattern=r"^[^@]+@sha256:[0-9a-f]{64}$")]  # a tag would fix no code
    env: tuple[str, ...]
    unsafe_settings: tuple[str, ...]
    image_disk: StrictBool


def describe_agent_policy(rego: str | None) -> AgentPolicy:
    if rego is None:
        return AgentPolicy("none", "unknown")
    try:
        if chart_fingerprint(rego) in _CHART_FINGERPRINTS:
            _, pins = _split(rego, "pins")
            chosen = _Choices(**{name: pins[name] for name in _Choices.model_fields})
            server = Container(chosen.image, tuple(pins["command"]), chosen.env)
            return AgentPolicy("chart", "forbidden", (server,), chosen.unsafe_settings, chosen.image_disk)
    except (KeyError, ValueError, RecursionError):
        pass
    return AgentPolicy("other", "allowed" if _OPEN_DOOR.search(rego) else "unknown", _claimed(rego))


def chart_fingerprint(rego: str) -> str:
    """Covers all of the policy but the choices. ValueError if it does not end in `pins`."""
    rules, pins = _split(rego, "pins")
    fixed = {name: value for name, value in pins.items() if name not in _Choices.model_fields}
    return hashlib.sha256(json.dumps([rules, fixed], sort_keys=True).encode()).hexdigest()


def _split(rego: str, name: str) -> tuple[str, dict[str, Any]]:
    """The rules, and the JSON object that is assigned to `name` after them."""
    rules, _, rest = rego.partition(f"\n{name} := ")
    data = json.loads(rest, object_pairs_hook=_without_repeats)
    if not isinstance(data, dict):
        raise ValueError("not an object")
    return rules, data


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) != len(pairs):
        raise ValueError("a key is repeated, and the agent might take the other value")
    return found


def _claimed(rego: str) -> tuple[Container, ...]:
    """The containers in a policy from Kata's genpolicy."""
    try:
        specs = [each["OCI"] for each in _split(rego, "policy_data")[1]["containers"]]
        return tuple(
            Container(
                str(spec["Annotations"].get("io.kubernetes.cri.image-name", "pause")),
                tuple(map(str, spec["Process"].get("Args", ()))),
                tuple(map(str, spec["Process"].get("Env", ()))),
            )
            for spec in specs
        )
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
        return ()
