"""What a valid policy allows, or fails to, that its author may not have meant."""

from collections.abc import Iterator
from dataclasses import dataclass

from sealgate.errors import printable
from sealgate.evidence.claims import CpuClaims
from sealgate.policy.azure import BOOT_LOADER_PCR
from sealgate.policy.platform import SnpRule, TdxRule, grace_until
from sealgate.policy.rules import Policy, Rule
from sealgate.verify.certificates import iso_time

_DAY = 86400
_LONG_LEASE_DAYS = 7
_EXPIRY_NOTICE_DAYS = 30

# By the key of the `gpu` table that gives the consent.
_GPU_CONSENTS = {
    "allow_unencrypted_nvlink": ("unencrypted-nvlink", "Whoever can tap NVLink reads the model and prompts."),
    "allow_stale_ocsp_for": ("stale-ocsp", "A GPU that NVIDIA has just revoked can still pass."),
}

_Found = Iterator[tuple[str, str]]


@dataclass(frozen=True)
class Weakness:
    id: str
    rule: int | None  # counted from 1; None for the policy as a whole
    message: str


def weaknesses(policy: Policy, *, now: int, for_broker: bool) -> list[Weakness]:
    found = []
    if policy.test_roots is not None:
        found.append(Weakness("test-roots", None, "It trusts simulated hardware, and so protects nothing."))
    if not policy.allow:
        found.append(Weakness("no-rules", None, "It has no rule, and so refuses every server."))
    for_broker = for_broker or any(rule.customer for rule in policy.allow)
    first_seen: dict[bytes, int] = {}
    for number, rule in enumerate(policy.allow, 1):
        notes = [*_of_machine(rule), *_of_terms(rule, now)]
        if for_broker and rule.customer is None:
            notes.append(("no-customer", "It names no `customer`, so a broker ignores it."))
        if (first := first_seen.setdefault(rule.to_json(), number)) != number:
            notes.append(("duplicate", f"It repeats rule {first}: removing one of them changes nothing."))
        found += [Weakness(id, number, message) for id, message in notes]
    return found


def assumptions(rule: Rule, cpu: CpuClaims) -> _Found:
    """What a rule that was made from a machine takes on trust, and its owner has yet to hear of."""
    if rule.snp and rule.snp.measurement_covers_kernel:
        yield (
            "kernel-claim",
            "It states that the measurement covers the kernel, which no report shows. On Google Cloud "
            "that is untrue, and any system would pass.",
        )
    if rule.azure:
        yield "paravisor-claim", "Its PCRs count only if its measurement is that of Microsoft's paravisor."
    if end := grace_until(rule, cpu):
        yield "grace-period", grace_notice(end)


def grace_notice(end: int) -> str:
    return f"The firmware is outdated, and passes only in its grace period, until {iso_time(end)}."


def _of_machine(rule: Rule) -> _Found:
    if rule.workload == "trust-guest-root":
        yield "trust-guest-root", "Whoever is root in the VM can read the model and the prompts."
    if rule.azure:
        if not any(rule.azure.pcrs.get(BOOT_LOADER_PCR, b"")):
            yield "firmware-only", f"Without PCR {BOOT_LOADER_PCR}, it allows any system on this paravisor."
    elif rule.tdx and not any((rule.tdx.rtmr1 or b"") + (rule.tdx.rtmr2 or b"")):
        yield "firmware-only", "Without `rtmr1` and `rtmr2`, it allows any system on this firmware."
    if rule.tdx:
        yield from _of_tdx(rule.tdx)
    if rule.snp:
        yield from _of_snp(rule.snp)
    yield from (_GPU_CONSENTS[key] for key, value in rule.gpu if value and key in _GPU_CONSENTS)
    if rule.unsafe:
        yield "unsafe", f"It allows settings that can expose secrets: {printable(', '.join(rule.unsafe))}."


def _of_tdx(rule: TdxRule) -> _Found:
    if outdated := [status for status in rule.tcb_statuses if status.startswith(("OutOfDate", "TDRelaunch"))]:
        yield "outdated-firmware", f"It allows firmware with known flaws: {', '.join(outdated)}."
    if not rule.min_tcb_evaluation_data_number:
        yield (
            "no-firmware-floor",
            "Without `min_tcb_evaluation_data_number`, Intel's older and more lenient evaluations count too.",
        )


def _of_snp(rule: SnpRule) -> _Found:
    if rule.min_tcb.snp is None or rule.min_tcb.microcode is None:
        yield "no-firmware-floor", "AMD gives no verdict on firmware: set `snp` and `microcode` in `min_tcb`."
    elif rule.product is None:
        yield "no-product", "Each product counts its firmware levels apart, so `min_tcb` needs a `product`."


def _of_terms(rule: Rule, now: int) -> _Found:
    if rule.lease == "boot":
        yield "boot-lease", 'With lease = "boot", a running server cannot be revoked.'
    elif rule.lease > _LONG_LEASE_DAYS * _DAY:
        yield "long-lease", f"A revoked server that avoids the broker runs on for {rule.lease // _DAY} days."
    left = rule.seconds_left(now)
    if left is not None and left <= 0:
        yield "expired", f"It expired on {rule.expires:%Y-%m-%d}, and allows nothing."
    elif left is not None and left < _EXPIRY_NOTICE_DAYS * _DAY:
        yield "expires-soon", f"It expires on {rule.expires:%Y-%m-%d}."
