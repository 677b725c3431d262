"""Waiting for the broker and the server, through the routes that an operator would use."""

import ssl
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import httpx2

from sealgate.errors import Failure, Kind, SealgateError, refusal
from sealgate_server.demo.children import Child

_POLL_SECONDS = 0.1
_SECONDS_BETWEEN_REMINDERS = 10
_STAGE_LABELS = {
    "attesting": "Attesting the CPU and GPUs, and asking the broker for the key",
    "unsealing": "Unsealing the model into memory",
    "loading": "Starting the engine",
    "self-test": "Testing the engine",
}


def _poll(client: httpx2.Client, url: str, children: Sequence[Child]) -> httpx2.Response:
    """The first answer of any status."""
    while True:
        time.sleep(_POLL_SECONDS)
        for each in children:
            each.require_running()
        try:
            return client.get(url)
        except httpx2.TransportError:
            continue


def wait_for_broker(broker: Child, url: str, certificate: Path) -> None:
    with httpx2.Client(verify=ssl.create_default_context(cafile=certificate), trust_env=False) as client:
        _poll(client, f"{url}/healthz", [broker])


def _as_error(document: dict[str, Any]) -> SealgateError:
    if "failures" not in document:
        return SealgateError(document["message"], next_step=document["next_step"])
    return refusal(Failure(**{**each, "kind": Kind(each["kind"])}) for each in document["failures"])


def wait_until_ready(metrics_url: str, children: Sequence[Child], say: Callable[[str], None]) -> None:
    """Raises the server's own error if it is refused or fails."""
    shown, began, reminders = "", time.monotonic(), 0
    with httpx2.Client(trust_env=False) as client:
        while not (response := _poll(client, f"{metrics_url}/readyz", children)).is_success:
            state = response.json()
            if state.get("error"):
                raise _as_error(state["error"])
            label, waited = _STAGE_LABELS.get(state["stage"], shown), time.monotonic() - began
            if label != shown:
                say(label)
                shown, began, reminders = label, time.monotonic(), 0
            elif waited // _SECONDS_BETWEEN_REMINDERS > reminders:
                reminders += 1
                say(f"  ... {waited:.0f} s")
