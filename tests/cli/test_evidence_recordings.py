"""Each recording gives its manifest's verdict, reasons and values through the command."""

import json

import pytest

from tests.support import needs
from tests.support.evidence_command import failure_ids, verify

pytestmark = pytest.mark.filterwarnings("error:Parsed a serial number")

CPU = {item["id"]: item for item in json.loads(needs.vectors("cpu", "manifest.json").read_text())["items"]}
GPU = {item["id"]: item for item in json.loads(needs.vectors("gpu", "manifest.json").read_text())}

# The manifest's reasons, as a check id and an exit code.
REASONS = {
    "wrong_chain": ("snp.chain", 3),
    "report_signature": ("snp.signature", 3),
    "chip_id_mismatch": ("snp.chip-id", 3),
    "certificate_tcb_mismatch": ("snp.certificate-tcb", 3),
    "ask_revoked": ("snp.revoked", 3),
    "event_log_mismatch": ("tdx.event-log", 3),
    "debug": ("cpu.debug", 4),
    "tcb_out_of_date": ("cpu.tcb-outdated", 4),
    "tcb_below_floor": ("cpu.tcb-outdated", 4),
    "no_matching_tcb_level": ("tdx.tcb-level", 4),
    "sept_ve_disable_clear": ("tdx.attributes", 4),
    "service_td_bound": ("tdx.service-td", 4),
    "vmpl_not_0": ("snp.vmpl", 4),
    "collateral_expired": ("cpu.validity", 5),
    "certificate_not_valid_at_time": ("cpu.validity", 5),
    "fmspc_mismatch": ("tdx.fmspc", 5),
    "wrong_pck_crl": ("tdx.pck-crl", 5),
}
NRAS_REFUSALS = {
    "fail-nonce-8gpu-20260520": (3, {"gpu.nonce", "nras.result"}),
    "fail-nonce-8gpu-20260629": (3, {"gpu.nonce", "nras.result"}),
    "unknown-kid-20260904": (5, {"nras.unknown-key"}),
    "claims3-hopper-nokey-20250611": (3, {"nras.signer"}),
    "claims3-switch-staging-nokey-20250628": (3, {"nras.signer", "nras.issuer"}),
    "dev-service-canned-20251120": (3, {"nras.signer", "nras.issuer", "nras.measurements", "nras.claim"}),
    "claims4-overall-only-20261007": (3, {"nras.signer", "nras.devices"}),
}


def in_manifest_terms(cpu):
    if cpu["tee"] == "tdx":
        rtmrs = [cpu[f"rtmr{index}"] for index in range(4)]
        return cpu | {"ppid": cpu["hardware_id"], "rtmr": rtmrs, "td_attributes": hex(cpu["td_attributes"])}
    return cpu | {
        "chip_id": cpu["hardware_id"],
        "signing_key": cpu["signer"].upper(),
        "policy": hex(cpu["guest_policy"]),
        "platform_info": hex(cpu["platform_info"]),
        "tcb": {which: cpu[f"{which}_tcb"] for which in ("reported", "current", "committed", "launch")},
    }


@pytest.mark.parametrize(
    "name", [name for name, item in CPU.items() if item["kind"].removeprefix("azure-") in ("tdx", "snp")]
)
def test_cpu_recording(name):
    item = CPU[name]
    code, document = verify(needs.vectors("cpu", name), "--at", item["verify_at"])
    reasons = [REASONS[reason] for reason in item["refuse_reasons"]]
    assert (document["verdict"] == "ok") == (item["expected"] == "accept")
    assert code == (reasons[0][1] if reasons else 0)
    assert failure_ids(document) == {check for check, _ in reasons}
    assert not document["simulated"]

    shown = in_manifest_terms(document["claims" if code in (0, 4) else "unverified"]["cpu"])
    compared = shown.keys() & item["values"].keys()
    assert len(compared) >= 12
    for key in compared:
        found = sorted(shown[key]) if key == "advisory_ids" else shown[key]
        assert found == item["values"][key], key
    if azure := shown["azure"]:
        values, settings = item["values"], item["values"]["vm_configuration"]
        assert (azure["tpm_nonce"], azure["user_data"]) == (
            values["tpm_nonce"],
            values["runtime_user_data"].lower(),
        )
        assert (azure["vm_id"], azure["secure_boot"]) == (settings["vmUniqueId"], settings["secure-boot"])
        assert list(azure["pcrs"].values()) == json.loads(
            needs.vectors("cpu", name, "pcrs_sha256.json").read_text()
        )
    assert bool(azure) == name.startswith("az-")
    if item["kind"].endswith("snp"):
        assert any("CRL" in gap for gap in document["not_checked"]) != item["crl_included"]


def test_a_report_without_certificates_is_shown_and_not_accepted():
    code, document = verify(needs.vectors("cpu", "snp-19"))
    assert (code, failure_ids(document)) == (5, {"cpu.endorsement-missing"})
    shown, values = in_manifest_terms(document["unverified"]["cpu"]), dict(CPU["snp-19"]["values"])
    assert shown["reported_tcb"] == values.pop("tcb")["reported"]
    assert values.items() <= shown.items()


@pytest.mark.parametrize("name", [name.removeprefix("nras/") for name in GPU if name.startswith("nras/")])
def test_nras_recording(name):
    item = GPU[f"nras/{name}"]
    expected = item["expected"]
    code, document = verify(
        needs.vectors("gpu", "nras", name), "--at", item["valid_at"]["unix"], "--nonce", item["nonce"]
    )
    assert (code == 0) == (item["expected_verdict"] == "accept")
    assert (code, failure_ids(document)) == NRAS_REFUSALS.get(name, (0, set()))
    summary, listed = ("nras_switches", "switches") if "switch" in name else ("nras", "devices")

    shown = document["unverified" if code else "claims"]
    names = {"iss": "issuer", "overall": "overall_result", "nbf": "not_before", "exp": "expires_at"}
    for key in expected.keys() & {*names, "claims_version", "kid"}:
        assert shown[summary][names.get(key, key)] == expected[key]
    if "x-nvidia-error-details" in expected:
        assert "4010 NONCE_NOT_MATCHING" in [failure["observed"] for failure in document["failures"]]
    if "hwmodel" in expected:
        devices = shown["gpu"][listed]
        assert shown[summary]["hardware_models"] == [expected["hwmodel"]]
        assert [device["ueid"] for device in devices] == list(expected["ueids"].values())
        for field, value in devices[0].items():
            claim = f"x-nvidia-{'switch' if 'switch' in name else 'gpu'}-{field.replace('_', '-')}"
            assert field == "ueid" or value == expected.get(claim, "")
    if code == 0:
        assert any("NVSwitches" in gap for gap in document["not_checked"]) == (expected["devices"] == 8)


def test_keys_under_both_of_nvidias_intermediates():
    item = GPU["jwks/two-intermediates"]
    paths = [needs.vectors("gpu", name) for name in item["files"]]
    code, document = verify(*paths, "--at", item["valid_at"]["iso"])
    assert (code, len(document["claims"]["jwks"]["kids"])) == (0, 2)
    assert failure_ids(verify(*paths, "--at", "2026-10-23")[1]) == {"nras.validity"}


@pytest.mark.parametrize("files", [["request", "response", "jwks"], ["response", "jwks"]])
def test_a_recorded_answer_for_another_nonce(files):
    item = GPU["nras/hopper-1gpu-595-20260629"]
    paths = [needs.vectors("gpu", item["id"], f"{name}.json") for name in files]
    assert verify(*paths, "--at", item["valid_at"]["unix"])[0] == 0
    code, document = verify(*paths, "--at", item["valid_at"]["unix"], "--nonce", "00" * 32)
    assert code == 3
    assert "nras.nonce" in failure_ids(document)
