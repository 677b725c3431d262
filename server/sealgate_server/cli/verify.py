"""`sealgate verify`."""

import os
import re
from pathlib import Path
from typing import Annotated

import typer

from sealgate.errors import InputError, printable
from sealgate_server.cli import caller_options as options
from sealgate_server.cli.output import JsonFlag, note, print_json

_PEM_LABEL = re.compile(rb"-----BEGIN ([^-]*)")


def verify(
    url: options.Url,
    policy: options.PolicyFile = None,
    key: options.KeyFile = None,
    model_digest: options.ModelDigest = None,
    max_age: options.MaxAge = options.DEFAULT_MAX_AGE,
    allow_simulated: options.AllowSimulated = False,
    ehbp: options.Ehbp = False,
    ca_cert: options.CaCert = None,
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Demand a CPU report that is made just now.")
    ] = False,
    save_cert: Annotated[
        Path | None, typer.Option(metavar="F", help="If it passes, save its certificate for curl to pin.")
    ] = None,
    save_bundle: Annotated[
        Path | None, typer.Option(metavar="F", help="Save what it publishes in a new file, even if it fails.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Check a running server's evidence, and that this connection ends in it."""
    from sealgate.client._examination import look_at
    from sealgate.client._settings import Settings, load_trust, server_url
    from sealgate.client._verdicts import read_published
    from sealgate_server.cli import verdict_report as report

    server = server_url(url)
    trust = load_trust(
        policy, key, model_digest=model_digest, max_age=max_age, allow_simulated=allow_simulated
    )
    settings = Settings.of(trust, ehbp=ehbp, ca_cert=ca_cert)
    if save_cert and ehbp:
        raise InputError(
            "--save-cert does not go with --ehbp, since the balancer's certificate is not attested"
        )
    if save_cert and os.path.lexists(save_cert) and not _is_one_certificate(save_cert):
        raise InputError(
            f"{printable(save_cert)} exists, and is not a single certificate",
            next_step="Give --save-cert a new file.",
        )
    if save_bundle and os.path.lexists(save_bundle):
        raise InputError(
            f"{printable(save_bundle)} exists already", next_step="Give --save-bundle a new file."
        )

    shown = look_at(server, settings, fresh=fresh)
    if save_bundle:
        read_published(shown.document)
        _save(save_bundle, shown.document)
    verdict = shown.judged(settings)
    if save_cert:
        _save(save_cert, report.for_curl(shown.certificate))

    passed = [*report.passed(verdict, trust), *report.passed_live(verdict, ehbp=ehbp, fresh=fresh)]
    gaps = report.not_checked(verdict, trust) + report.not_checked_live(ehbp=ehbp, fresh=fresh)
    if as_json:
        facts = {**report.facts(verdict), "valid_until": verdict.valid_until, "fresh": fresh}
        print_json({"verdict": "ok", **facts, "checks": dict(passed), "not_checked": gaps})
    else:
        print(report.as_text(f"Verified {server}", verdict, passed, gaps))
    if save_cert:
        note(report.curl_advice(shown.certificate, server.host, save_cert))


def _is_one_certificate(path: Path) -> bool:
    """As an earlier run left it. A file with a private key or several authorities is not ours to replace."""
    from sealgate.documents.files import MAX_TEXT_BYTES, read_bytes

    content = read_bytes(path, MAX_TEXT_BYTES) if path.is_file() else b"?"
    return not content or _PEM_LABEL.findall(content) in ([b"CERTIFICATE"], [b"CERTIFICATE", b"PUBLIC KEY"])


def _save(path: Path, content: bytes) -> None:
    from sealgate.documents.files import write_file

    try:
        write_file(path, content)
    except OSError as error:
        raise InputError(f"cannot write {printable(path)}: {error.strerror}") from None
