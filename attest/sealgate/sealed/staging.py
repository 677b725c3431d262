"""Makes a folder appear whole or not at all."""

import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sealgate.documents.files import make_folder, sync_folder
from sealgate.errors import InputError


def require_vacant(out: Path) -> None:
    """`out` must be a name that a finished folder can be renamed to."""
    if not out.exists():
        return
    if not out.is_dir() or any(out.iterdir()):
        raise InputError(
            f"{out} already exists, and sealing replaces nothing",
            next_step="Name a new folder, or remove this one first.",
        )
    if os.path.ismount(out) or out.samefile("."):
        raise InputError(
            f"{out} is a mount point or the working folder, so it cannot be put in place in one step",
            next_step=f"Name a new folder inside it, such as {out / 'sealed'}.",
        )


@contextmanager
def staged_folder(out: Path) -> Iterator[Path]:
    """A hidden folder beside `out`, which becomes `out` if the block ends well."""
    make_folder(out.parent)
    _remove_abandoned(out)
    staged = _staging_name(out)
    try:
        staged.mkdir()
        yield staged
        for folder, _, _ in os.walk(staged):
            sync_folder(Path(folder))
        with suppress(FileNotFoundError):
            out.rmdir()
        staged.rename(out)
        sync_folder(out.parent)
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def _staging_name(out: Path) -> Path:
    return out.with_name(f".{out.name}.{secrets.token_hex(8)}.partial")


def _remove_abandoned(out: Path) -> None:
    for entry in list(out.parent.iterdir()):
        if re.fullmatch(rf"\.{re.escape(out.name)}\.[0-9a-f]{{16}}\.partial", entry.name):
            # Renamed first: if its maker still runs, it must fail rather than publish what is left.
            with suppress(OSError):
                shutil.rmtree(entry.rename(_staging_name(out)))
