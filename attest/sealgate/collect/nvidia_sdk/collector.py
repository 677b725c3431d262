"""Runs in the SDK's environment: `collector.py gpus|switches NONCE` prints the devices' evidence as JSON."""

import json
import logging
import os
import sys


class _Errors(logging.Handler):
    """Takes the place of the SDK's log files. The SDK swallows most errors, and only logs them."""

    first = ""

    def __init__(self, *_: object, **__: object) -> None:
        super().__init__()

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.ERROR and not _Errors.first:
            _Errors.first = str(record.msg).strip()


def _collect(kind: str, nonce: str) -> list[dict[str, str]]:
    # `ppcie_mode` is inverted: False lets it work in Protected PCIe mode, and in the others too.
    if kind == "gpus":
        from verifier.cc_admin import collect_gpu_evidence_remote

        return collect_gpu_evidence_remote(nonce, ppcie_mode=False)
    from nv_attestation_sdk.verifiers.nv_switch_verifier.nvswitch_admin import collect_evidence_remote

    return collect_evidence_remote(nonce, ppcie_mode=False)


def main() -> None:
    result = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the SDK logs to standard output too
    logging.FileHandler = _Errors
    devices, crash = [], ""
    try:
        for each in _collect(*sys.argv[1:]):
            devices.append({"report": each["evidence"], "certificates": each["certificate"]})
    except (Exception, SystemExit) as error:
        devices, crash = [], f"{type(error).__name__}: {error.__cause__ or error}"
    json.dump({"devices": devices, "error": crash or _Errors.first}, result)
    result.close()
    os._exit(0)  # its threads may still be waiting for the driver


main()
