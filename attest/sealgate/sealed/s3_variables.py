"""The AWS_* variables. The library reads them itself, takes an empty one as set, and panics on a bad one."""

import os
import re

from sealgate.errors import InputError
from sealgate.sealed.urls import checked_endpoint

_ENDPOINTS = ("AWS_ENDPOINT", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3")
_FORMS = {
    "AWS_ACCESS_KEY_ID": r"[ -~]+",
    "AWS_SESSION_TOKEN": r"[!-~]+",
    "AWS_REGION": r"[\w-]+",
    "AWS_DEFAULT_REGION": r"[\w-]+",
}


def tidy_s3_variables() -> None:
    """Compose passes an unset variable as empty, and a secret made from a file ends with a newline."""
    for name, value in [item for item in os.environ.items() if item[0].startswith("AWS_")]:
        if not (tidy := value.strip()):
            del os.environ[name]
        elif problem := _problem(name, tidy):
            raise InputError(f"the variable {name} {problem}")
        elif tidy != value:
            os.environ[name] = tidy


def _problem(name: str, value: str) -> str | None:
    if name in _ENDPOINTS:
        try:
            checked_endpoint(value)
        except ValueError as error:
            return str(error)
    if name in _FORMS and not re.fullmatch(_FORMS[name], value, re.ASCII):
        return "has a character that cannot be part of it"
    return None
