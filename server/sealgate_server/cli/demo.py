"""`sealgate demo`."""

import signal
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Literal

import typer

from sealgate.errors import InputError
from sealgate_server.cli.output import SIMULATED_NOTICE, JsonFlag, note, own_command, print_json
from sealgate_server.cli.progress import byte_progress
from sealgate_server.config.faults import SimulatedFault

_Fault = Literal[SimulatedFault, "tampered-weights"]
_GPU_FAULTS = ("gpu-cc-off", "gpu-devtools", "gpu-missing", "nras-down")


def demo(
    folder: Annotated[
        Path, typer.Option("--dir", metavar="D", help="Where its files go. Each run replaces the last one's.")
    ] = Path("sealgate-demo"),
    model: Annotated[
        str, typer.Option(metavar="ID_OR_DIR", help="A Hugging Face id or a model's folder.")
    ] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    tee: Annotated[Literal["tdx", "snp"], typer.Option(help="The CPU to simulate.")] = "tdx",
    gpus: Annotated[int, typer.Option(min=0, max=8, help="How many GPUs to simulate.")] = 1,
    fault: Annotated[
        _Fault | None, typer.Option(help="Break one thing, show the refusal, and exit with its code.")
    ] = None,
    engine_url: Annotated[
        str | None, typer.Option(metavar="URL", help="Use this running engine in place of SGLang.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Run the whole system on this machine, with simulated hardware, until Ctrl-C."""
    if sys.platform != "linux":
        raise InputError("the server runs only on Linux")
    if fault in _GPU_FAULTS and gpus == 0:
        raise InputError(f"--fault {fault} needs at least one GPU")

    from sealgate_server.demo.folder import DemoFolder
    from sealgate_server.demo.ports import reserved_port
    from sealgate_server.demo.running import Choices, prepare, running
    from sealgate_server.demo.usage import instructions
    from sealgate_server.process import STOP_SIGNALS

    def interrupt(*_: object) -> None:
        for number in STOP_SIGNALS:  # a second Ctrl-C must not cut the clean-up short
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    for number in STOP_SIGNALS:
        signal.signal(number, interrupt)

    note(SIMULATED_NOTICE)
    place = DemoFolder(folder.resolve())
    with place.claimed(), ExitStack() as held:
        ports = [held.enter_context(reserved_port()) for _ in range(3)]
        with byte_progress("Sealing the model") as progress:
            api_keys = prepare(place, Choices(model, tee, gpus, fault, engine_url), ports, progress)
        with running(place, api_keys, note) as (summary, children):
            try:
                if as_json:
                    print_json(summary.model_dump(mode="json"))
                else:
                    print(f"\n{instructions(summary, own_command())}\n{SIMULATED_NOTICE}\nCtrl-C stops it.")
                sys.stdout.flush()
                while True:
                    time.sleep(0.5)
                    for each in children:
                        each.require_running()
            except KeyboardInterrupt:
                pass
    note(f"Stopped. The logs stay in {place.root}.")
