import site
from types import SimpleNamespace

import pytest

from sealgate.endorse import VendorConfig
from sealgate_server.boot.identity import unsafe_settings
from sealgate_server.config.engine import EngineConfig
from sealgate_server.config.hardware import HardwareConfig


def stated(environment=None, *, model=None, vendors=None, **hardware):
    config = SimpleNamespace(
        engine=EngineConfig(served_name="m"),
        gateway=SimpleNamespace(tls="attested"),
        hardware=HardwareConfig(**hardware),
        model=model,
        vendors=VendorConfig(**vendors or {}),
    )
    return unsafe_settings(config, environment or {})


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *[(key, "/elsewhere") for key in ("tsm_dir", "event_log", "tpm_device", "sdk_python")],
        ("metadata_url", "http://127.0.0.1:9"),
    ],
)
def test_each_path_or_address_of_the_operators_is_stated(key, value):
    assert stated(**{key: value}) == stated() | {f"hardware.{key}": value}


def test_the_defaults_and_the_choice_of_collector_are_harmless():
    assert not [name for name in stated(gpu_collector="sdk") if name.startswith("hardware.")]


@pytest.mark.parametrize("name", ["LOCPATH", "GLIBC_TUNABLES"])
def test_variables_that_steer_the_c_library(name):
    assert stated({name: "x"})[f"env.{name}"] == "x"


@pytest.mark.parametrize(
    ("enabled", "folder", "listed"), [(True, "", True), (True, "absent", False), (False, "", False)]
)
def test_a_user_site_folder_counts_if_python_reads_it(enabled, folder, listed, tmp_path, monkeypatch):
    monkeypatch.setattr(site, "ENABLE_USER_SITE", enabled)
    monkeypatch.setattr(site, "USER_SITE", str(tmp_path / folder))
    assert ("python.user_site" in stated()) == listed
