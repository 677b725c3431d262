"""Tests need no public CA, and each HTTP client that loads the system's bundle spends 70 ms on it."""

import os
from contextlib import contextmanager

import pytest

from sealgate_server.certificates import self_signed

_VARIABLE = "SSL_CERT_FILE"
_AS_GIVEN = os.environ.get(_VARIABLE)


@contextmanager
def without_the_systems_bundle(folder):
    (folder / "ca.pem").write_bytes(self_signed("Signs nothing", []).certificate_pem)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(_VARIABLE, str(folder / "ca.pem"))
        yield


@contextmanager
def downloading():
    """For what fetches packages or a model. Also a decorator."""
    with pytest.MonkeyPatch.context() as patch:
        if _AS_GIVEN is None:
            patch.delenv(_VARIABLE, raising=False)
        else:
            patch.setenv(_VARIABLE, _AS_GIVEN)
        yield
