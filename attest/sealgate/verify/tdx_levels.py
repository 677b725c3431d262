"""Where a quote stands in Intel's TCB info.

dcap-qvl gives the status of every quote that can be allowed. For one that it refuses it gives only a line of
text, so this explains those: their status, or the components that are too old to have one. It also
works out since when firmware has been outdated, which no document states.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, get_args

from pydantic import AwareDatetime, BaseModel, Field

from sealgate.documents.model import Hex
from sealgate.evidence.claims import TcbStatus
from sealgate.evidence.tdx import TdxQuote

_DAY = 86400
# Intel's standard collateral enforces an update a year after disclosing it, on its level's `tcbDate`.
_ENFORCED_AFTER = 365 * _DAY
_ENFORCEMENT_LEEWAY = 30 * _DAY
_LONGEST_BETWEEN_UPDATES = 275 * _DAY
_SHORT_LIST = Field(fail_fast=True, max_length=256)


class _Component(BaseModel):
    svn: int
    type: str = ""


class _Versions(BaseModel):
    sgxtcbcomponents: Annotated[list[_Component], _SHORT_LIST] = []
    tdxtcbcomponents: Annotated[list[_Component], _SHORT_LIST] = []
    pcesvn: int = 0
    isvsvn: int = 0


class _Level(BaseModel):
    tcb: _Versions
    status: TcbStatus = Field(alias="tcbStatus")
    date: AwareDatetime = Field(alias="tcbDate")
    advisory_ids: Annotated[list[str], _SHORT_LIST] = Field([], alias="advisoryIDs")


class _Module(BaseModel):
    id: str
    levels: Annotated[list[_Level], _SHORT_LIST] = Field(alias="tcbLevels", min_length=1)


class IntelDocument(BaseModel):
    """What the TCB info and the QE identity have in common. Levels run from newest to oldest."""

    issued: AwareDatetime = Field(alias="issueDate")
    next_update: AwareDatetime = Field(alias="nextUpdate")
    evaluation_data_number: int = Field(alias="tcbEvaluationDataNumber")
    levels: Annotated[list[_Level], _SHORT_LIST] = Field(alias="tcbLevels", min_length=1)


class TcbInfo(IntelDocument):
    fmspc: Hex
    modules: Annotated[list[_Module], _SHORT_LIST] = Field([], alias="tdxModuleIdentities")


@dataclass(frozen=True)
class Standing:
    status: TcbStatus | None = None
    advisory_ids: tuple[str, ...] = ()
    shortfall: tuple[str, ...] = ()


def look_up(quote: TdxQuote, info: TcbInfo) -> Standing:
    if info.fmspc != quote.fmspc:
        return Standing()
    matched = [next((level for level in info.levels if not any(_too_old(quote, level.tcb))), None)]
    shortfall = [] if matched[0] else list(_too_old(quote, info.levels[-1].tcb))

    version, generation = quote.tee_tcb_svn[:2]
    if generation:
        name, listed = _module_levels(generation, info)
        matched.append(next((level for level in listed if version >= level.tcb.isvsvn), None))
        if matched[-1] is None:
            wanted = f"needs {listed[-1].tcb.isvsvn}" if listed else "which Intel does not list"
            shortfall.append(f"TDX module {name} is {version}, {wanted}")
    if shortfall:
        return Standing(shortfall=tuple(shortfall))

    levels = [level for level in matched if level]
    status = max((level.status for level in levels), key=get_args(TcbStatus).index)
    advisories = sorted({advisory for level in levels for advisory in level.advisory_ids})
    return Standing(status, tuple(advisories))


def _module_levels(generation: int, info: TcbInfo) -> tuple[str, list[_Level]]:
    name = f"TDX_{generation:02X}"
    return name, [level for module in info.modules if module.id.upper() == name for level in module.levels]


def outdated_since(quote: TdxQuote, info: TcbInfo, qe_identity: IntelDocument) -> int | None:
    """When the first of the platform, the TDX module and the quoting enclave became outdated, if any has."""
    matched = _matched_levels(quote, info, qe_identity)
    dates = [_superseded(level, levels) for level, levels in matched if level.status.startswith("OutOfDate")]
    # Collateral that did not wait the year may have been saying so since the disclosure.
    latest = max(info.issued, qe_identity.issued).timestamp() + _ENFORCEMENT_LEEWAY
    return min(
        (day if day + _ENFORCED_AFTER > latest else day + _ENFORCED_AFTER for day in dates), default=None
    )


def other_statuses(quote: TdxQuote, info: TcbInfo, qe_identity: IntelDocument) -> tuple[TcbStatus, ...]:
    """What Intel holds against the parts that are not outdated. A quote's status is only the worst one."""
    statuses = {level.status for level, _ in _matched_levels(quote, info, qe_identity)}
    return tuple(sorted(each for each in statuses if not each.startswith(("UpToDate", "OutOfDate"))))


def _matched_levels(
    quote: TdxQuote, info: TcbInfo, qe_identity: IntelDocument
) -> list[tuple[_Level, list[_Level]]]:
    """Each part's level, and the list that it is in. Empty if a part has none."""
    parts = [(qe_identity.levels, [quote.qe_svn >= level.tcb.isvsvn for level in qe_identity.levels])]
    for svn in (quote.tee_tcb_svn, quote.current_tee_tcb_svn):
        running = replace(quote, tee_tcb_svn=svn)
        parts.append((info.levels, [not any(_too_old(running, level.tcb)) for level in info.levels]))
        if svn[1]:
            levels = _module_levels(svn[1], info)[1]
            parts.append((levels, [svn[0] >= level.tcb.isvsvn for level in levels]))
    if not all(any(reached) for _, reached in parts):
        return []
    return [(levels[reached.index(True)], levels) for levels, reached in parts]


def _superseded(level: _Level, levels: list[_Level]) -> int:
    """Intel re-dates a level for as long as it is current, so a successor's date alone can be too late."""
    successors = (other.date.timestamp() for other in levels if other.date > level.date)
    return int(min([level.date.timestamp() + _LONGEST_BETWEEN_UPDATES, *successors]))


def _too_old(quote: TdxQuote, wanted: _Versions) -> Iterator[str]:
    if quote.pce_svn < wanted.pcesvn:
        yield f"PCE SVN is {quote.pce_svn}, needs {wanted.pcesvn}"
    # A module with a generation has levels of its own, which cover the first two TDX components.
    for group, found, components, first in (
        ("SGX", quote.cpu_svn, wanted.sgxtcbcomponents, 0),
        ("TDX", quote.tee_tcb_svn, wanted.tdxtcbcomponents, 2 if quote.tee_tcb_svn[1] else 0),
    ):
        for index, (svn, component) in enumerate(zip(found, components, strict=False)):
            if index >= first and svn < component.svn:
                label = f" ({component.type})" if component.type else ""
                yield f"{group} component {index}{label} is {svn}, needs {component.svn}"
