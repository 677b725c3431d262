"""AMD's certificates, and a stand-in for the Key Distribution Service that publishes them."""

import re
from collections.abc import Iterable
from datetime import datetime, timedelta

from sealgate.evidence.types import SnpCertificates
from sealgate.simulate import snp
from sealgate.simulate.pki import current_time, mint_crl
from sealgate.simulate.simulation import Simulation
from sealgate.simulate.web import Request, Response

_LEVEL_PARAMETERS = ("blSPL", "teeSPL", "snpSPL", "ucodeSPL")


def mint_certificates(
    simulation: Simulation,
    *,
    chip_id: bytes = snp.CHIP_ID,
    tcb: snp.Tcb = snp.TCB,
    issued: datetime | None = None,
    revoked: Iterable[int] = (),
) -> SnpCertificates:
    """A VCEK for seven years and a CRL for one, from `issued`: by default a day ago, as KDS dates them."""
    issued = issued or current_time() - timedelta(days=1)
    year = timedelta(days=365)
    return SnpCertificates(
        leaf=snp.mint_vcek(simulation, chip_id=chip_id, tcb=tcb, valid=(issued, issued + 7 * year)),
        chain=simulation.ask.chain_pem,
        crl=mint_crl(simulation.ark, (issued, issued + year), revoked),
    )


def answer(request: Request, simulation: Simulation) -> Response:
    route = re.fullmatch(rf"/vcek/v1/{snp.PRODUCT}/([^/]+)", request.path)
    if request.method != "GET" or route is None:
        return Response(404)
    if route[1] == "cert_chain":
        return Response(200, simulation.ask.chain_pem.encode())
    if route[1] == "crl":
        return Response(200, mint_certificates(simulation).crl or b"")
    if route[1].lower() != snp.CHIP_ID.hex():
        return Response(404)
    # A level that is left out counts as 0.
    levels = [request.query.get(name, "0") for name in _LEVEL_PARAMETERS]
    in_range = all(re.fullmatch(r"[0-9]{1,3}", level) and int(level) < 256 for level in levels)
    if not in_range or request.query.keys() - _LEVEL_PARAMETERS:
        return Response(400)
    return Response(200, mint_certificates(simulation, tcb=snp.Tcb(*map(int, levels))).leaf)
