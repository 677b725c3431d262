"""Logs of numbered records. As a program, it appends to one for ever and prints each acknowledged number."""

import os
import sys
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from sealgate.log.notes import Signer
from sealgate.log.reader import read_log
from sealgate.log.writer import LogWriter

SIGNER = Signer("test", Ed25519PrivateKey.from_private_bytes(bytes(32)))
ORIGIN = "sealgate/test"


def written(folder, count=5, signer=SIGNER):
    with LogWriter(folder, ORIGIN, signer) as log:
        for number in range(count):
            log.append({"n": number})
    return folder / "records.jsonl"


def numbers(folder):
    return [entry.fields["n"] for entry in read_log(folder, ORIGIN, SIGNER.verifier)]


def append_for_ever(folder, number, report):
    with LogWriter(folder, ORIGIN, SIGNER) as log:
        while True:
            log.append({"n": number, "padding": "x" * (number % 7 * 3000)})
            os.write(report, b"%d\n" % number)
            number += 1


if __name__ == "__main__":
    append_for_ever(Path(sys.argv[1]), int(sys.argv[2]), sys.stdout.fileno())
