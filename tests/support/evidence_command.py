"""Runs `sealgate evidence verify` in this process, since there are many recordings to get through."""

import io
import json
import sys
from contextlib import redirect_stderr, redirect_stdout
from unittest.mock import patch

import pytest

from sealgate_server.cli import main


def verify_text(*args):
    """The exit code, and all that was printed."""
    output = io.StringIO()
    with (
        patch.object(sys, "argv", ["sealgate", "evidence", "verify", *map(str, args)]),
        redirect_stdout(output),
        redirect_stderr(output),
        pytest.raises(SystemExit) as stopped,
    ):
        main()
    return stopped.value.code, output.getvalue()


def verify(*args):
    code, output = verify_text(*args, "--json")
    return code, json.loads(output)


def failure_ids(document):
    return {failure["id"] for failure in document["failures"]}
