"""The OpenAI-compatible API, health and metrics."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sealgate_server.gateway.server import Gateway

__all__ = ["Gateway"]


def __getattr__(name: str) -> object:
    # On demand, so that `api_keys` can be imported without the web stack.
    if name == "Gateway":
        from sealgate_server.gateway.server import Gateway

        return Gateway
    raise AttributeError(name)
