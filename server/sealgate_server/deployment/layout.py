"""Where a new deployment's files go."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Layout:
    root: Path

    @property
    def broker(self) -> Path:
        """Stays with the model's owner."""
        return self.root / "broker"

    @property
    def server(self) -> Path:
        """Goes to the confidential VM."""
        return self.root / "server"

    @property
    def simulation(self) -> Path:
        return self.root / "simulation"

    @property
    def broker_config(self) -> Path:
        return self.broker / "broker.toml"

    @property
    def broker_key(self) -> Path:
        return self.broker / "broker.pub"

    @property
    def server_config(self) -> Path:
        return self.server / "server.toml"

    @property
    def public_policy(self) -> Path:
        """Written after the first boot, from its evidence."""
        return self.server / "policy.toml"

    @property
    def api_key(self) -> Path:
        return self.root / "api-key.txt"
