"""Runs the real `sealgate` command."""

import json
import subprocess
import sys

SEALGATE = [sys.executable, "-m", "sealgate_server"]


def sealgate(*args, **options):
    return subprocess.run([*SEALGATE, *map(str, args)], capture_output=True, text=True, **options)


def sealgate_json(*args, **options):
    """The exit code and the one JSON document that `--json` promises."""
    done = sealgate(*args, "--json", **options)
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)
