"""Where a quote stands in Intel's TCB info.

dcap-qvl gives the status of every quote that can be allowed. For one that it refuses it gives only a line of
text, so this explains those: their status, or the components that are too old to have one.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import get_args

from pydantic import AwareDatetime, BaseModel, Field

from sealgate.documents.model import Hex
from sealgate.evidence.claims import TcbStatus
from sealgate.evidence.tdx import TdxQuote


class _Component(BaseModel):
    svn: int
    type: str = ""


class _Versions(BaseModel):
    sgxtcbcomponents: list[_Component] = []
    tdxtcbcomponents: list[_Component] = []
    pcesvn: int = 0
    isvsvn: int = 0


class _Level(BaseModel):
    tcb: _Versions
    status: TcbStatus = Field(alias="tcbStatus")
    advisory_ids: list[str] = Field([], alias="advisoryIDs")


class _Module(BaseModel):
    id: str
    levels: list[_Level] = Field(alias="tcbLevels", min_length=1)


class IntelDocument(BaseModel):
    """What the TCB info and the QE identity have in common. Levels run from newest to oldest."""

    issued: AwareDatetime = Field(alias="issueDate")
    next_update: AwareDatetime = Field(alias="nextUpdate")
    evaluation_data_number: int = Field(alias="tcbEvaluationDataNumber")
    levels: list[_Level] = Field(alias="tcbLevels", min_length=1)


class TcbInfo(IntelDocument):
    fmspc: Hex
    modules: list[_Module] = Field([], alias="tdxModuleIdentities")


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
        name = f"TDX_{generation:02X}"
        listed = [level for module in info.modules if module.id.upper() == name for level in module.levels]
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
