"""A small process between the server and the engine, which cleans up however the server ends.

It runs as the server's user in a session of its own, with the standard library alone. Standard input is a
socket to the server, on which it gets its `Plan` as a line of JSON. A further byte asks it to free the model,
and it answers FREED. When the socket closes or the engine ends, it kills every process below it, removes the
engine's files and exits with the engine's status.

Given a user and a command as arguments, it only becomes that command.
"""

import contextlib
import ctypes
import json
import os
import resource
import select
import shutil
import signal
import socket
import subprocess
import sys
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, TypedDict

MEMORY_FOLDER = Path("/dev/shm")
MODEL, HOME, LAUNCHER = "model", "home", "launcher.py"  # in the plan's folder
FREED = b"."

_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE, _PR_SET_CHILD_SUBREAPER, _PR_SET_NO_NEW_PRIVS = 1, 4, 36, 38


class Plan(TypedDict):
    folder: str
    files: dict[str, int]  # the model's paths and descriptors
    listener: int
    command: list[str]
    environment: dict[str, str]
    api_key: str
    switch: Any  # an account.Switch


def _prctl(option: int, value: int) -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))):
        raise OSError(ctypes.get_errno(), f"prctl {option} failed")


def _restrict() -> None:
    """All but the last two settings pass to the engine."""
    # A limit of 0 does not stop a dump into a pipe, as to systemd or apport. A limit of 1 does.
    limit = 0 if resource.getrlimit(resource.RLIMIT_CORE)[1] == 0 else 1
    resource.setrlimit(resource.RLIMIT_CORE, (limit, limit))
    with contextlib.suppress(FileNotFoundError):  # a kernel that cannot dump at all
        Path("/proc/self/coredump_filter").write_text("0")
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)
    _prctl(_PR_SET_DUMPABLE, 0)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def _spawn(command: list[str], plan: Plan, descriptors: list[int]) -> "subprocess.Popen[bytes]":
    """Start a process as the engine's user. The descriptors are then its alone."""
    process = subprocess.Popen(
        command,
        cwd=Path(plan["folder"], HOME),
        env=plan["environment"],
        stdin=subprocess.PIPE,
        pass_fds=descriptors,
        umask=0o077,
        preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        **plan["switch"],
    )
    for descriptor in descriptors:
        os.close(descriptor)
    return process


def _hold_model(plan: Plan) -> "subprocess.Popen[bytes]":
    """Only a dumpable process of the engine's own user can lend it descriptors through /proc."""
    holder = _spawn(["/bin/cat"], plan, list(set(plan["files"].values())))
    for name, descriptor in plan["files"].items():
        link = Path(plan["folder"], MODEL, name)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(f"/proc/{holder.pid}/fd/{descriptor}")
    return holder


def _supervise(plan: Plan, server: socket.socket, signals: socket.socket) -> int:
    folder, switch = Path(plan["folder"]), plan["switch"]
    shutil.copyfile(Path(__file__).with_name(LAUNCHER), folder / LAUNCHER)  # ours may be closed to its user
    (folder / HOME).mkdir(0o700)
    os.chown(folder / HOME, switch.get("user", -1), switch.get("group", -1))
    holder = _hold_model(plan)
    engine = _spawn(plan["command"], plan, [plan["listener"]])
    assert engine.stdin
    with contextlib.suppress(BrokenPipeError), engine.stdin:
        engine.stdin.write(f"{plan['api_key']}\n".encode())

    while (status := engine.poll()) is None:
        readable, _, _ = select.select([server, signals], [], [])
        if signals in readable and signal.SIGTERM in signals.recv(4096):
            return -signal.SIGKILL
        if server in readable:
            if not server.recv(1):
                return -signal.SIGKILL
            holder.kill()
            holder.wait()
            server.sendall(FREED)
    return status


def _children() -> list[int]:
    found = []
    for process in Path("/proc").iterdir():
        with contextlib.suppress(OSError):
            if process.name.isdigit():
                parent = (process / "stat").read_bytes().rpartition(b")")[2].split()[1]
                if int(parent) == os.getpid():
                    found.append(int(process.name))
    return found


def _kill_descendants() -> None:
    """Orphans become our children, so this also reaches processes that left the session."""
    while children := _children():
        for child in children:
            os.kill(child, signal.SIGKILL)
        for child in children:
            os.waitpid(child, 0)


def remove_files(folder: Path) -> None:
    """The engine's folder, and the files beside it that the launcher claimed, if they are its user's."""
    patterns = [claim.name.removeprefix("claim.") for claim in (folder / HOME).glob("claim.*")]
    for path in MEMORY_FOLDER.iterdir():
        if any(fnmatchcase(path.name, pattern) for pattern in patterns):
            with contextlib.suppress(OSError):
                if path.lstat().st_uid == (folder / HOME).stat().st_uid:
                    path.unlink()
    shutil.rmtree(folder, ignore_errors=True)


def main() -> int:
    _restrict()
    os.umask(0o022)
    signals, wake = socket.socketpair()
    wake.setblocking(False)
    signal.set_wakeup_fd(wake.fileno())
    for number in (signal.SIGCHLD, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])

    server = socket.socket(fileno=os.dup(0))  # 0 stays open until we exit, which is how the server knows
    with server.makefile("rb") as lines:
        plan: Plan = json.loads(lines.readline())
    folder = Path(plan["folder"])
    folder.mkdir(0o711)
    try:
        status = _supervise(plan, server, signals)
    finally:
        _kill_descendants()
        remove_files(folder)
    return status if status >= 0 else 128 - status


def become(switch: Any, command: list[str]) -> None:
    """Turn into `command`, as restricted as the engine. A fork of the server must never change its user."""
    _restrict()
    os.umask(0o077)
    if switch:
        os.setgroups(switch["extra_groups"])
        os.setgid(switch["group"])
        os.setuid(switch["user"])
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.execv(command[0], command)


if __name__ == "__main__":
    if sys.argv[1:]:
        become(json.loads(sys.argv[1]), sys.argv[2:])
    sys.exit(main())
