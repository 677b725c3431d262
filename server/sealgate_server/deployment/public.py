"""What `sealgate init --public` does: a server with no broker, whose model is neither copied nor fetched."""

from pathlib import Path

from sealgate.sealed.plain import list_plain
from sealgate_server.config.model import HubModel
from sealgate_server.deployment import templates
from sealgate_server.deployment.creation import Plan, staged_layout, write_server
from sealgate_server.hub import pin_model


def create_public_deployment(root: Path, plan: Plan) -> Path | HubModel:
    """Returns the model as the config names it. Makes all of it or nothing."""
    with staged_layout(root) as layout:
        model = pin_model(plan.model)
        if isinstance(model, Path):
            list_plain(model)
        if plan.tee is not None:
            from sealgate.simulate import Simulation

            Simulation.create(layout.simulation)
        layout.server.mkdir()
        tables = {"model": str(model), "public": {"policy": layout.public_policy.name}}
        write_server(layout, plan, templates.PUBLIC_SERVER, tables)
    return model
