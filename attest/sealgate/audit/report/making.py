"""From logs to a verdict and its page."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from sealgate.audit.checkpoints import load_checkpoints
from sealgate.audit.report.history import History
from sealgate.audit.report.page import render_page
from sealgate.audit.results import Audit, Period
from sealgate.audit.selection import checkpoints_of_customer, paths_of_customer
from sealgate.audit.verification import ALL_TIME, open_logs
from sealgate.errors import InputError, printable
from sealgate.log.notes import VerifierKey
from sealgate.policy import Policy


def make_report(
    paths: Sequence[Path],
    broker_key: VerifierKey | None,
    *,
    customer: str | None = None,
    period: Period = ALL_TIME,
    allow_simulated: bool = False,
    policy: Policy | None = None,
    since: Iterable[Path] = (),
) -> tuple[Audit, str]:
    """An audit that fails has a page too."""
    earlier = [saved for path in since for saved in load_checkpoints(path)]
    with open_logs(paths_of_customer(paths, customer), broker_key, period) as logs:
        for read in logs.reads:
            if (manifest := read.source.manifest) and customer not in (None, manifest.customer):
                raise InputError(f"{read.source.shown} was exported for {printable(manifest.customer)}")
        if customer is not None:
            earlier = list(
                checkpoints_of_customer(earlier, customer, {read.log.origin for read in logs.reads})
            )
        logs.reconciler.check_earlier(earlier)
        history = History(logs.reads)
        for event in logs.examination.events(broker_key, policy, None):
            history.add(event)
        audit = logs.result(allow_simulated=allow_simulated, earlier=[saved.note for saved in earlier])
    page = render_page(audit, history, key=broker_key, customer=customer, own_policy=policy is not None)
    return audit, page
