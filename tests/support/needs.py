"""What tests need from outside the checkout. A missing part skips the test, and fails it in CI."""

import os
import shutil
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parents[2]
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def missing(reason):
    if os.environ.get("CI"):
        pytest.fail(f"{reason} (required in CI)", pytrace=False)
    pytest.skip(reason, allow_module_level=True)


def vectors(*parts):
    """A path in the recorded evidence, which is not part of this repository."""
    root = Path(os.environ.get("SEALGATE_VECTORS", CHECKOUT.parent / "shared" / "vectors"))
    if not root.is_dir():
        missing("no recorded evidence: set SEALGATE_VECTORS to its folder")
    return root.joinpath(*parts)


def program(name):
    search_path = os.pathsep.join([str(CHECKOUT / ".tools" / "bin"), os.environ.get("PATH", "")])
    return shutil.which(name, path=search_path) or missing(f"{name} is not installed")
