"""The user that the engine runs as."""

import os
import pwd
import stat
from pathlib import Path
from typing import TypedDict

from sealgate.errors import InputError
from sealgate_server.config.engine import EngineConfig

_DEVICES = Path("/dev")
_OPEN_TO_ALL = stat.S_IROTH | stat.S_IWOTH


class Switch(TypedDict, total=False):
    """The arguments of `subprocess.Popen` that change the user. Empty to stay who we are."""

    user: int
    group: int
    extra_groups: list[int]


def engine_account(config: EngineConfig) -> pwd.struct_passwd | None:
    """None if the engine runs as our own user."""
    if config.user is None:
        return None
    try:
        account = pwd.getpwnam(config.user)
    except KeyError:
        raise InputError(
            f"engine.user: there is no user {config.user}",
            next_step="Create that user, or remove engine.user to run the engine as nobody.",
        ) from None
    return None if account.pw_uid == os.geteuid() else account


def switch_to_engine(config: EngineConfig) -> Switch:
    account = engine_account(config)
    if account is None:
        return Switch()
    groups = _gpu_groups() if config.device == "cuda" else []
    return Switch(user=account.pw_uid, group=account.pw_gid, extra_groups=groups)


def _gpu_groups() -> list[int]:
    """The groups of those GPU devices that are not open to all. Never root's, which opens much else."""
    devices = [path.stat() for path in _DEVICES.glob("nvidia*") if not path.is_dir()]
    return sorted({each.st_gid for each in devices if each.st_mode & _OPEN_TO_ALL != _OPEN_TO_ALL} - {0})
