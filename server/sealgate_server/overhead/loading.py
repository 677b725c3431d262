"""A run from a file, or from a folder of files that each add loads or repeats."""

from collections.abc import Iterator
from pathlib import Path

from sealgate.documents.files import read_text
from sealgate.errors import InputError, printable
from sealgate_server.overhead.json_lines import json_objects
from sealgate_server.overhead.other_clients import other_run
from sealgate_server.overhead.result import FORMAT, MAX_RESULT_BYTES, Load, parse_result
from sealgate_server.overhead.runs import Run, run_of
from sealgate_server.overhead.setup import Difference, differences

_MAX_PARTS = 2000


def load_run(path: Path) -> Run:
    parts: list[Run] = []
    for place, part in _parts(path):
        if len(parts) == _MAX_PARTS:
            raise InputError(f"{path} holds more than {_MAX_PARTS:,} results")
        if parts and (found := _mixed(parts[0], part)):
            raise InputError(f"{place} differs from the first result in {path}: {'; '.join(map(str, found))}")
        parts.append(part)
    if not parts:
        raise InputError(f"{path} is empty, or has no .json or .jsonl file")
    # A copy of a file would pass for a repeat that agrees perfectly.
    repeats = {(each.load, *each.means.items()): each for part in parts for each in part.repeats}
    if not any(repeat.completed for repeat in repeats.values()):
        raise InputError(f"{path} holds no whole trial with a request that succeeded")
    first = parts[0]
    return Run(
        first.client,
        first.setup,
        list(repeats.values()) if len(parts) > 1 else first.repeats,
        first.method,
        tuple(dict.fromkeys(name for part in parts for name in part.stated)),
        all(part.complete for part in parts),
        list(dict.fromkeys(warning for part in parts for warning in part.warnings)),
    )


def method_differences(a: Run, b: Run) -> list[Difference]:
    if a.client != b.client:
        return [Difference.of("client", a.client, b.client)]
    pairs = ((name, value, b.method.get(name)) for name, value in a.method.items())
    return [Difference.of(name, x, y) for name, x, y in pairs if None not in (x, y) and x != y]


def _mixed(a: Run, b: Run) -> list[Difference]:
    cc = [Difference.of("cc", a.setup.cc, b.setup.cc)] if a.setup.cc != b.setup.cc else []
    return [*cc, *differences(a.setup, b.setup), *method_differences(a, b)]


def _parts(path: Path) -> Iterator[tuple[str, Run]]:
    loads: dict[Load, None] = {}
    for file in _files(path):
        text, name = read_text(file, MAX_RESULT_BYTES), printable(file)
        if f'"{FORMAT}"' in text and '"total_input_tokens"' not in text:
            yield name, run_of(parse_result(text, name))
            continue
        for place, document in json_objects(text, name):
            run = other_run(place, document, list(loads))
            loads[run.repeats[0].load] = None
            yield place, run


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    # Not hidden files, and not the second file that vLLM writes for PyTorch's dashboard.
    return sorted(
        file
        for file in path.iterdir()
        if file.suffix in (".json", ".jsonl")
        and not file.name.startswith(".")
        and ".pytorch." not in file.name
    )
