"""Each recording of a device, manifest, OCSP answer or root gives its manifest's verdict and values."""

import base64
import json
import re
from datetime import datetime

import pytest
import tomlkit

from tests.support import needs
from tests.support.evidence_command import failure_ids, verify, verify_text

FOLDER = needs.vectors("gpu")
ITEMS = {item["id"]: item for item in json.loads((FOLDER / "manifest.json").read_text())}
H100 = FOLDER / "evidence" / "hopper-1gpu-550.90.07.json"
H100_RIMS = [
    FOLDER / "rim" / f"{name}.xml"
    for name in ITEMS["evidence/hopper-1gpu-550.90.07"]["expected"]["mismatching_rim_indexes"]
]
REFUSALS = {
    "evidence/hopper-1gpu-bad-signature": {"gpu.signature", "gpu.firmware-id"},
    "evidence/switch-same-device-x4": {"gpu.duplicate"},
}
MODES = {"0000": "single-gpu", "0100": "encrypted-nvlink", "0200": "protected-pcie"}


def named(prefix):
    return [name for name in ITEMS if name.startswith(prefix)]


def path_of(name):
    return FOLDER / ITEMS[name]["files"][0]


def window(name):
    ends = re.findall(r"\d{4}-\d\d-\d\d(?: [\d:+]+)?", ITEMS[name]["valid_at"])
    return [int(datetime.fromisoformat(end if " " in end else f"{end}T00:00Z").timestamp()) for end in ends]


def during(name):
    return sum(window(name)) // 2


def test_no_kind_of_recording_is_left_out():
    assert {name.split("/")[0] for name in ITEMS} == {"nras", "jwks", "evidence", "rim", "ocsp", "certs"}


@pytest.mark.parametrize("name", named("evidence/"))
def test_device_evidence(name):
    item, expected = ITEMS[name], ITEMS[name]["expected"]
    code, document = verify(path_of(name), "--nonce", item["nonce"])
    assert (code, failure_ids(document)) == ((3, REFUSALS[name]) if name in REFUSALS else (0, set()))
    assert (code == 0) == item["expected_verdict"].startswith("authentic")
    assert any(gap.startswith("the firmware") for gap in document["not_checked"])

    shown = document["unverified" if code else "claims"]
    assert (shown["reports"]["models"], shown["reports"]["nonce"]) == ([expected["model_cn"]], item["nonce"])
    assert shown["gpu"]["verifier"] is None
    if "bios" in expected:
        assert [each["bios_version"] for each in shown["gpu"]["switches"]] == [expected["bios"]] * expected[
            "devices"
        ]
        return
    versions = [(each["driver_version"], each["vbios_version"]) for each in shown["gpu"]["devices"]]
    assert versions == [(expected["driver"], expected["vbios"])] * expected["devices"]
    assert (
        f"NV_GPU_VBIOS_{expected['board']}_{expected['vbios'].replace('.', '')}"
        in shown["reports"]["rim_ids"]
    )
    by_status = {"aa": "protected-pcie", "55": "single-gpu"}.get(expected["opaque21"])
    assert shown["gpu"]["mode"] == MODES.get(expected["feature_flag"], by_status)


@pytest.mark.parametrize(
    ("name", "rim", "indexes"),
    [
        (name, *pair)
        for name in named("evidence/")
        for pair in ITEMS[name]["expected"].get("mismatching_rim_indexes", {}).items()
    ],
)
def test_measurements(name, rim, indexes):
    _, document = verify(path_of(name), path_of(f"rim/{rim}"), "--at", during(f"rim/{rim}"))
    assert failure_ids(document) == REFUSALS.get(name, set()) | ({"rim.measurements"} if indexes else set())
    found = [each for each in document["failures"] if each["id"] == "rim.measurements"]
    assert [(rim in each["expected"], each["observed"]) for each in found] == [
        (True, f"GPU-0 differs at index {index}") for index in indexes
    ]
    assert not any(rim in gap for gap in document["not_checked"])


@pytest.mark.parametrize(
    ("name", "switches", "matches"),
    [
        (name, *pair)
        for name in named("evidence/")
        for pair in ITEMS[name]["expected"].get("topology_matches", {}).items()
    ],
)
def test_topology(name, switches, matches):
    code, document = verify(path_of(name), path_of(f"evidence/{switches}"))
    assert code == (0 if matches else 3)
    assert ("switch.topology" in failure_ids(document)) != matches
    if matches:
        assert len(document["claims"]["gpu"]["switches"]) == 4
        assert not any("NVSwitches" in gap for gap in document["not_checked"])


@pytest.mark.parametrize("name", named("rim/"))
def test_manifest(name):
    authentic = ITEMS[name]["expected_verdict"].startswith("authentic")
    code, document = verify(path_of(name), "--at", during(name))
    assert (code, failure_ids(document)) == ((0, set()) if authentic else (3, {"rim.signature"}))
    (shown,) = document["claims" if authentic else "unverified"]["rims"]["manifests"]
    assert ITEMS[name]["expected"].items() <= shown.items()
    assert [shown[key] // 86400 * 86400 for key in ("not_before", "expires_at")] == window(name)
    if authentic:
        assert failure_ids(verify(path_of(name), "--at", shown["expires_at"] + 1)[1]) == {"rim.validity"}


@pytest.mark.parametrize("name", named("ocsp/"))
def test_ocsp_answer(name):
    expected, (start, end) = ITEMS[name]["expected"], window(name)
    files = H100, *H100_RIMS, path_of(name)
    code, document = verify(*files, "--at", during(name))
    assert code == 0
    assert document["claims"]["ocsp"]["answers"] == [
        {
            "about": expected["about"],
            "status": ITEMS[name]["expected_verdict"],
            "responder": expected["responder"],
            "hash_algorithm": expected["certid_hash"],
            "not_before": start,
            "expires_at": end,
        }
    ]
    assert failure_ids(verify(*files, "--at", end + 1)[1]) == {"ocsp.stale"}
    code, alone = verify(path_of(name), "--at", during(name))
    assert (code, failure_ids(alone)) == (5, {"ocsp.unrelated"})
    assert alone["unverified"]["ocsp"]["answers"][0]["status"] == "good"


@pytest.mark.parametrize("name", named("certs/"))
def test_root(name):
    code, document = verify(path_of(name))
    assert (code, [*document["claims"]["roots"]["sha256"].values()]) == (
        0,
        [ITEMS[name]["expected"]["sha256"]],
    )


@pytest.mark.parametrize(
    ("keys", "answers", "checks"),
    [
        ({}, ["ocsp"], {"gpu.local-verification", "ocsp.stale"}),
        ({"allow_local_verification": True}, ["ocsp"], {"ocsp.stale"}),
        ({"allow_local_verification": True, "allow_stale_ocsp_for": "70d"}, [], {"ocsp.missing"}),
        ({"allow_local_verification": True, "allow_stale_ocsp_for": "70d"}, ["ocsp"], set()),
    ],
)
def test_a_real_h100_under_a_policy_without_nras(tmp_path, keys, answers, checks):
    """The answers on its own certificates were recorded two months before those on its manifests."""
    rule = {"model": "sha256:" + "00" * 32, "workload": "trust-guest-root", "tdx": {"mr_td": "00" * 48}}
    (policy := tmp_path / "policy.toml").write_text(
        tomlkit.dumps({"version": 1, "allow": [rule | {"gpu": {"count": 1, **keys}}]})
    )
    files = H100, *H100_RIMS, *(FOLDER / name for name in answers)
    assert failure_ids(verify(*files, "--at", "2025-10-25", "--policy", policy)[1]) == checks


def test_files_as_people_save_them(tmp_path):
    answer, at = path_of("ocsp/gpu-vbios-l4"), during("ocsp/gpu-vbios-l4")
    windows = (
        '<?xml version="1.0" encoding="UTF-8"?>\r\n' + H100_RIMS[0].read_text().replace("\n", "\r\n") + "\r\n"
    )
    (tmp_path / "a").write_bytes(windows.encode("utf-16"))
    (tmp_path / "b").write_text(
        json.dumps({"id": "x", "rim": base64.b64encode(H100_RIMS[1].read_bytes()).decode()})
    )
    (tmp_path / "c").write_bytes(base64.encodebytes(answer.read_bytes()))
    assert verify(H100, tmp_path, "--at", at) == verify(H100, *H100_RIMS, answer, "--at", at)
    code, text = verify_text(H100, tmp_path, "--at", at)
    assert code == 0
    assert all(part in text for part in ("RIM-1", "about HCC RIM L4 Signer, status good", "revocation: no"))
