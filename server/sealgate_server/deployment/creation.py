"""What `sealgate init` does."""

import os
import pwd
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from sealgate.documents.files import make_folder, sync_folder, write_file
from sealgate.documents.parsing import parse_toml
from sealgate.documents.urls import is_loopback
from sealgate.errors import InputError
from sealgate.evidence.types import Tee
from sealgate.sealed import Progress, SealResult, seal_model
from sealgate.sealed.staging import require_vacant
from sealgate_server.broker.customers import add_customer
from sealgate_server.broker.keystore import FolderKeyStore
from sealgate_server.broker.signing_key import create_signer
from sealgate_server.certificates import self_signed
from sealgate_server.config.broker_link import checked_broker_url
from sealgate_server.config.faults import SimulatedFault
from sealgate_server.config.server import ServerConfig
from sealgate_server.deployment import templates
from sealgate_server.deployment.layout import Layout
from sealgate_server.gateway.api_keys import add_key
from sealgate_server.hub import resolve_model

FIRST_CUSTOMER = "default"
FIRST_TENANT = "default"
_SIMULATION = "../simulation"


@dataclass(frozen=True)
class Plan:
    model: str
    broker_url: str = ""  # a public model has none
    tee: Tee | None = None  # set to simulate that hardware
    gpus: int = 1
    fault: SimulatedFault | None = None
    gateway: dict[str, object] = field(default_factory=dict)  # more settings for these two tables
    engine: dict[str, object] = field(default_factory=dict)

    @property
    def served_name(self) -> str:
        folder = Path(os.path.expanduser(self.model))  # noqa: PTH111 (Path's own raises for an unknown ~user)
        name = folder.resolve().name if folder.is_dir() else self.model.partition("@")[0]
        return re.sub(r"[^A-Za-z0-9._/+-]+", "-", name).lstrip("._/+-")[:200] or "model"


@dataclass(frozen=True)
class Created:
    sealed: SealResult
    api_key: str = field(repr=False)


def create_deployment(root: Path, plan: Plan, progress: Progress | None = None) -> Created:
    """Makes all of it or nothing, and touches nothing that is there."""
    try:
        checked_broker_url(plan.broker_url)
    except ValueError as error:
        raise InputError(f"the broker's URL is not usable: {error}") from None
    with staged_layout(root) as layout:
        return _fill(layout, plan, progress)


@contextmanager
def staged_layout(root: Path) -> Iterator[Layout]:
    """A hidden folder, which becomes `root` if the block succeeds."""
    require_vacant(root)
    root = root.resolve()
    make_folder(root.parent)
    staged = Layout(root.with_name(f".{root.name}.{secrets.token_hex(4)}.unfinished"))
    staged.root.mkdir()
    try:
        yield staged
        _move_into_place(staged.root, root)
    finally:
        shutil.rmtree(staged.root, ignore_errors=True)


def _move_into_place(staged: Path, root: Path) -> None:
    """An empty folder that is already there is kept: it may be a shell's working directory."""
    if root.is_dir():
        for entry in staged.iterdir():
            entry.rename(root / entry.name)
        sync_folder(root)
    else:
        staged.rename(root)
        sync_folder(root.parent)


def _fill(layout: Layout, plan: Plan, progress: Progress | None) -> Created:
    layout.broker.mkdir(mode=0o700)
    layout.server.mkdir()
    certificate = _write_broker(layout, plan)
    token = add_customer(layout.broker / "customers.toml", FIRST_CUSTOMER)
    write_file(layout.server / "customer.token", f"{token}\n".encode(), secret=True)
    write_file(layout.server / "broker.crt", certificate)
    link = {
        "url": plan.broker_url,
        "public_key": layout.broker_key.read_text().strip(),
        "token_file": "customer.token",
        "certificate": "broker.crt",
    }
    api_key = write_server(layout, plan, templates.SERVER, {"model": "model", "broker": link})

    keys = FolderKeyStore(layout.broker / "keys")
    source = resolve_model(plan.model)
    return Created(
        seal_model(source, layout.server / "model", key_for=keys.get_or_create, progress=progress), api_key
    )


def write_server(layout: Layout, plan: Plan, comment: str, model_settings: Mapping[str, object]) -> str:
    """The server's config and first API key, which is returned."""
    api_key = add_key(layout.server / "api-keys.toml", FIRST_TENANT)
    write_file(layout.api_key, f"{api_key}\n".encode(), secret=True)
    text = templates.toml_file(comment, _server_settings(plan, model_settings))
    parse_toml(ServerConfig, text.decode(), Path(layout.server_config.name))  # before the long steps
    write_file(layout.server_config, text)
    return api_key


def _simulation_table(plan: Plan) -> dict[str, object]:
    return {"dir": _SIMULATION, **({"fault": plan.fault} if plan.fault else {})}


def _write_broker(layout: Layout, plan: Plan) -> bytes:
    """Returns its TLS certificate."""
    url, folder = urlsplit(plan.broker_url.strip()), layout.broker
    host = url.hostname or ""
    signer = create_signer(folder / "signing.key")
    write_file(layout.broker_key, f"{signer.verifier}\n".encode())
    tls = self_signed("Sealgate broker", [host])
    write_file(folder / "tls.crt", tls.certificate_pem)
    write_file(folder / "tls.key", tls.key_pem, secret=True)

    policy: dict[str, object] = {}
    settings: dict[str, object] = {
        "host": host if is_loopback(url.geturl()) else "::" if ":" in host else "0.0.0.0",
        "port": url.port or {"http": 80, "https": 443}[url.scheme],
        "signing_key": "signing.key",
        "policy": "policy.toml",
        "revocations": "revocations.toml",
        "customers": "customers.toml",
        "keys": "keys",
        "log_dir": "log",
    }
    if url.scheme == "https":
        settings["tls"] = {"certificate": "tls.crt", "key": "tls.key"}
    if plan.tee is not None:
        from sealgate.simulate import Simulation

        policy["test_roots"] = Simulation.create(layout.simulation).roots.model_dump(mode="json")
        settings["simulate"] = _simulation_table(plan)
    else:
        settings["vendors"] = {"cache_dir": "cache"}
    write_file(layout.broker_config, templates.toml_file(templates.BROKER, settings))
    write_file(folder / "policy.toml", templates.toml_file(templates.POLICY, policy))
    write_file(folder / "revocations.toml", templates.toml_file(templates.REVOCATIONS, {}))
    write_file(folder / "customers.toml", templates.toml_file(templates.CUSTOMERS, {}))
    return tls.certificate_pem


def _server_settings(plan: Plan, model_settings: Mapping[str, object]) -> dict[str, Any]:
    settings: dict[str, Any] = {
        "state_dir": "state",
        **model_settings,
        "gateway": {"api_keys": "api-keys.toml", "port": 8443, "metrics_port": 9464, **plan.gateway},
        "engine": {"served_name": plan.served_name, "device": "cuda", **plan.engine},
    }
    if plan.tee is not None:
        settings["simulate"] = {**_simulation_table(plan), "tee": plan.tee, "gpus": plan.gpus}
        settings["gateway"].update(host="127.0.0.1", metrics_host="127.0.0.1")
        # The CPU engine lies in this user's cache, which no other user can read.
        settings["engine"].update(device="cpu", user=pwd.getpwuid(os.geteuid()).pw_name)
    return settings
