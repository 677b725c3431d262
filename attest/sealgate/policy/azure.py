"""The part of a rule for Azure's vTPM. There the CPU measures only the paravisor, and PCRs the guest."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import Field

from sealgate.documents.model import Document, Hex32
from sealgate.errors import Failure, InputError
from sealgate.evidence.claims import AzureClaims
from sealgate.policy import platform_checks as checks

# Boot loader and kernel; GRUB's commands or the init data; initrd; a unified kernel image, its command line
# and its extensions. One that a way of booting leaves at zero must stay so.
WORKLOAD_PCRS = (4, 8, 9, 11, 12, 13)
BOOT_LOADER_PCR, INIT_DATA_PCR = 4, 8
_SECURE_BOOT_PCR = 7

# From 16 on they can be reset, or are unused.
_PcrIndex = Annotated[int, Field(ge=0, le=15)]


class AzureRule(Document):
    pcrs: dict[_PcrIndex, Hex32]


def azure_rule_for(azure: AzureClaims, *, whole_workload: bool) -> AzureRule:
    """Leaves out the PCRs that differ between replicas: they hold the VM's id, disks and boot order."""
    if missing := sorted({BOOT_LOADER_PCR, _SECURE_BOOT_PCR} - azure.pcrs.keys()):
        # The guest chooses what is quoted, and would so choose what its own rule leaves free.
        raise InputError(
            f"no rule fits this machine: its vTPM quote leaves out PCR {missing[0]}",
            next_step="Collect the evidence with Sealgate, which quotes it.",
        )
    wanted = {_SECURE_BOOT_PCR, *(WORKLOAD_PCRS if whole_workload else (BOOT_LOADER_PCR,))}
    return AzureRule(pcrs={index: value for index, value in azure.pcrs.items() if index in wanted})


def azure_failures(rule: AzureRule | None, azure: AzureClaims | None) -> Iterator[Failure]:
    if rule and azure:
        for index, wanted in rule.pcrs.items():
            if (found := azure.pcrs.get(index)) != wanted:
                observed = found.hex() if found else "not quoted"
                yield checks.CPU_MEASUREMENT.failure(f"PCR {index} {wanted.hex()}", f"PCR {index} {observed}")
    elif rule:
        yield checks.CPU_TEE.failure("a VM behind Azure's vTPM", "one that is not")
    elif azure:
        yield checks.CPU_TEE.failure("no vTPM, as the rule has no `azure` table", "Azure's vTPM")
