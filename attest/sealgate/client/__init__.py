"""HTTP clients that verify a Sealgate server before they send it anything.

client = OpenAI(base_url=..., api_key=..., http_client=VerifyingClient(policy="policy.toml"))
"""

from sealgate.client._clients import AsyncVerifyingClient, VerifyingClient

__all__ = ["AsyncVerifyingClient", "VerifyingClient"]
