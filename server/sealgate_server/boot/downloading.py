"""Downloads a public model in a child process, since the hub's client cannot be interrupted."""

import asyncio
import json
import logging
import sys
from contextlib import suppress
from pathlib import Path

from sealgate.errors import InputError, SealgateError
from sealgate_server.boot import checks
from sealgate_server.config.model import HubModel

_log = logging.getLogger("sealgate.boot")


async def download(model: HubModel) -> Path:
    """The snapshot's folder. CouldNotCheck is what may pass by itself."""
    _log.info("fetching the model", extra={"fields": {"model": str(model)}})
    child = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", __name__, model.repo, model.commit),
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.DEVNULL,
        start_new_session=True,  # Ctrl-C is for the server, which then ends it
    )
    try:
        output, _ = await child.communicate()
    finally:
        with suppress(ProcessLookupError):
            child.kill()
        await child.wait()
    try:
        result = json.loads(output.splitlines()[-1])
    except (ValueError, IndexError):
        raise checks.HUB.error(model, f"a download that ended with status {child.returncode}") from None
    if child.returncode == InputError.exit_code:
        raise InputError(result["message"], next_step=result["next_step"])
    if child.returncode:
        raise checks.HUB.error(model, result["message"])
    return Path(result["folder"])


def _main(repo: str, commit: str) -> None:
    from sealgate_server.hub import download_model

    try:
        print(json.dumps({"folder": str(download_model(repo, commit))}))
    except SealgateError as error:
        print(json.dumps(error.as_dict()))
        sys.exit(error.exit_code)


if __name__ == "__main__":
    _main(*sys.argv[1:])
