"""A policy as TOML, with comments for whoever will edit it."""

import re
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime

from sealgate.evidence.claims import Claims
from sealgate.evidence.roots import Roots
from sealgate.policy.proposal import rule_table
from sealgate.policy.rules import Rule

_IDS = "To allow only these very chips, and not all genuine ones of their kind:"
_COMMENTS = {
    "test_roots": "SIMULATED: these replace the vendors' roots, so this policy protects nothing.",
    "allow.customer": "Whose servers this rule is for, as named in `sealgate broker add-customer`.",
    "allow.model": "As `sealgate model digest` prints it.",
    "allow.workload": "What ties Sealgate's code to the measurements: init-data, measured-image or\n"
    "trust-guest-root. The last hides the VM's memory from the cloud, but not from root in it.",
    "allow.tdx.mr_td": "The VM's firmware. It changes when the cloud updates that.",
    "allow.tdx.rtmr0": "The firmware's configuration. It can change with the VM's size.",
    "allow.tdx.rtmr1": "With rtmr2: the boot loader, kernel, command line and initrd.",
    "allow.tdx.rtmr3": "What the running system has measured.",
    "allow.tdx.mr_config_id": "Set by the host. It counts only if measured code enforces it.",
    "allow.tdx.td_attributes": "With xfam: the settings and CPU features that the host chose.",
    "allow.tdx.tcb_statuses": "Intel's verdicts on the host's firmware that are good enough.",
    "allow.tdx.min_tcb_evaluation_data_number": "Refuses Intel's older, more lenient evaluations.",
    "allow.snp.measurement": "The VM at launch. On most clouds, that is only its firmware.",
    "allow.snp.measurement_covers_kernel": "YOUR CLAIM, which no report shows: it includes the kernel,\n"
    "initrd and command line. It is untrue on Google Cloud and AWS.",
    "allow.azure": "YOUR CLAIM, which no report shows: the measurement above is Microsoft's paravisor.\n"
    "Under any other, a guest can make these values up.",
    "allow.azure.pcrs": "4 is the boot loader and kernel, 7 Secure Boot, and the others what they load.",
    "allow.snp.host_data": "Set by the host. It counts only if measured code enforces it.",
    "allow.snp.min_tcb": "AMD gives no verdict on firmware: raise these after its security bulletins.",
    "allow.gpu": "Exactly this many GPUs must pass attestation.",
    "allow.gpu.allow_unencrypted_nvlink": "Protected PCIe: the GPUs talk to each other in the clear.",
    "allow.gpu.allow_local_verification": "The GPUs may be verified without NRAS, as on a closed network.",
    "allow.unsafe": "Each of these can expose the model or prompts. Remove what you do not accept.",
}


def commented_policy(rule: Rule, claims: Claims, *, issued_at: int, test_roots: Roots | None) -> str:
    # Lines that can be switched on, after the values of each table.
    optional = {"allow": ["To end this rule after a day of your choice:", "expires = 2030-01-31"]}
    if rule.customer:
        optional["allow"] += ["A revoked server that cannot reach the broker stops after:", 'lease = "24h"']
    if any(claims.cpu.hardware_id):
        optional[f"allow.{claims.cpu.tee}"] = [
            _IDS,
            assignment("hardware_ids", [claims.cpu.hardware_id.hex()]),
        ]
    if rule.tdx:
        grace = [
            "How long firmware that Intel newly calls outdated still passes; 0 for never:",
            'tcb_grace = "30d"',
        ]
        optional["allow.tdx"] = [*optional.get("allow.tdx", ()), *grace]
    if claims.gpu and claims.gpu.devices:
        optional["allow.gpu"] = [_IDS, assignment("hardware_ids", [gpu.ueid for gpu in claims.gpu.devices])]

    purpose = "Which machines get the model's key" if rule.customer else "Which servers this caller trusts"
    lines = [
        f"# {purpose}. One rule must fit whole: add a second for a rollout.",
        f"# Written from a bundle of {datetime.fromtimestamp(issued_at, UTC):%Y-%m-%d %H:%M} UTC. "
        "After a change, run `sealgate policy check`.",
        "version = 1",
    ]
    if test_roots is not None:
        lines += _table("test_roots", test_roots.model_dump(mode="json"), {})
    lines += _table("allow", rule_table(rule), optional)
    return "\n".join(lines) + "\n"


def _table(path: str, table: Mapping[str, object], optional: Mapping[str, list[str]]) -> Iterator[str]:
    yield ""
    yield from _comment(path)
    yield "[[allow]]" if path == "allow" else f"[{path}]"
    for key, value in table.items():
        if not isinstance(value, dict):
            yield from _comment(f"{path}.{key}")
            yield assignment(key, value)
    yield from (f"# {line}" for line in optional.get(path, ()))
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _table(f"{path}.{key}", value, optional)


def _comment(path: str) -> list[str]:
    return [f"# {line}" for line in _COMMENTS.get(path, "").splitlines()]


def assignment(key: str, value: object) -> str:
    """One line of TOML. A server words its own settings, so nothing in them stays invisible."""
    if key in ("td_attributes", "xfam") and isinstance(value, int):
        return f"{key} = {value:#x}"
    return f"{key if re.fullmatch(r'[A-Za-z0-9_-]+', key) else _value(key)} = {_value(value)}"


def _value(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_value, value))}]"
    if isinstance(value, str):
        escaped = value.replace("\\", "\\\\").replace('"', '\\"')
        return '"' + "".join(char if char.isprintable() else f"\\U{ord(char):08X}" for char in escaped) + '"'
    return str(value).lower()
