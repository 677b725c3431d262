"""Making a broker's and a server's folders that belong together."""

from sealgate_server.deployment.creation import Created, Plan, create_deployment
from sealgate_server.deployment.layout import Layout
from sealgate_server.deployment.public import create_public_deployment

__all__ = ["Created", "Layout", "Plan", "create_deployment", "create_public_deployment"]
