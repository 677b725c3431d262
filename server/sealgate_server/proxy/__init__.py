"""The verifying local proxy: plain HTTP for any OpenAI client, and a verifying client behind it."""

from sealgate_server.proxy.app import Proxy
from sealgate_server.proxy.serving import listen_address, serve_proxy

__all__ = ["Proxy", "listen_address", "serve_proxy"]
