"""A plain model's folder: finds its files, and refuses what would only fail later, on the server."""

import json
import os
import re
import stat
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sealgate.documents.files import read_bytes
from sealgate.errors import InputError, printable
from sealgate.sealed.selection import SkippedFile, is_skipped_folder, select_files
from sealgate.sealed.workers import Advance

_MAX_LISTED = 100_000
_MAX_DEPTH = 16
_BLOCK_BYTES = 512 << 10  # stays in the core's cache from reading to hashing to writing
_MAX_JSON_BYTES = 128 << 20
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_CONFIGS = ("config.json", "tokenizer_config.json", "preprocessor_config.json", "processor_config.json")
_FETCH_AGAIN = "Finish the download or copy, then seal again."


@dataclass(frozen=True)
class SourceFile:
    path: str
    size: int
    modified_ns: int


@dataclass(frozen=True)
class Source:
    files: tuple[SourceFile, ...]
    skipped: tuple[SkippedFile, ...]


def list_source(folder: Path) -> Source:
    """The model's files as they are now. Links are followed, as a Hugging Face cache is made of them."""
    paths = []
    try:
        for path in _walk(folder, "", ()):
            paths.append(path)
            if len(paths) > _MAX_LISTED:
                raise InputError(
                    f"{folder} holds more than {_MAX_LISTED:,} files",
                    next_step="Name the model's own folder.",
                )
    except OSError as error:
        raise InputError(f"cannot read the folder {printable(error.filename)}: {error.strerror}") from None
    selection = select_files(paths, folder)
    return Source(tuple(_describe(folder, path) for path in selection.kept), selection.skipped)


def _walk(folder: Path, prefix: str, above: tuple[Path, ...]) -> Iterator[str]:
    real = Path(os.path.realpath(folder))
    if real in above or len(above) > _MAX_DEPTH:
        raise InputError(f"{printable(folder)} links to a folder above it, or is nested too deeply")
    for entry in folder.iterdir():
        if not entry.is_dir():
            yield prefix + entry.name
        elif is_skipped_folder(entry.name):
            yield f"{prefix}{entry.name}/"
        else:
            yield from _walk(entry, f"{prefix}{entry.name}/", (*above, real))


def _describe(folder: Path, path: str) -> SourceFile:
    try:
        status = (folder / path).stat()
    except OSError as error:
        cause = "it is a broken link" if (folder / path).is_symlink() else error.strerror
        raise InputError(f"cannot read {folder / path}: {cause}", next_step=_FETCH_AGAIN) from None
    if not stat.S_ISREG(status.st_mode):
        raise InputError(f"{folder / path} is a pipe, socket or device", next_step="Remove it.")
    return SourceFile(path, status.st_size, status.st_mtime_ns)


def check_contents(folder: Path, source: Source) -> None:
    for file in source.files:
        try:
            _check_whole(folder / file.path, file.size)
        except OSError as error:
            raise InputError(f"cannot read {folder / file.path}: {error.strerror}") from None
    check_configuration(folder, {file.path for file in source.files}, folder)


def check_configuration(
    folder: Path, paths: Collection[str], model: object, *, copies: Mapping[str, Path] | None = None
) -> None:
    """Refuses remote code and missing shards. It reads no weights, so it can precede their download."""
    files = copies or {path: folder / path for path in paths}
    for name in _CONFIGS:
        if name in paths and _read_object(files[name]).get("auto_map"):
            raise InputError(
                f"{model} asks for remote code (`auto_map` in {name}), which would run beside the weights "
                "and prompts",
                next_step="If SGLang and transformers support this architecture themselves, remove "
                f"`auto_map` from {name} in a copy of the model and use that.",
            )
    if missing := sorted(set(_named_shards(files)).difference(paths)):
        others = f" and {len(missing) - 1:,} more" if len(missing) > 1 else ""
        raise InputError(f"{model} lacks the shard {printable(missing[0])}{others}", next_step=_FETCH_AGAIN)


def _named_shards(paths: Mapping[str, Path]) -> Iterator[str]:
    indexes = [path for path in paths if re.fullmatch(r"[^/]*\.safetensors\.index\.json", path)]
    for index in indexes:
        weight_map = _read_object(paths[index]).get("weight_map")
        if not isinstance(weight_map, dict):
            raise InputError(f"{paths[index]} has no `weight_map`", next_step=_FETCH_AGAIN)
        yield from map(str, weight_map.values())
    if indexes:
        return
    shards = [re.fullmatch(r"([^/]*)-(\d{5})-of-(\d{5})\.safetensors", path) for path in paths]
    for stem, count in {(shard[1], shard[3]) for shard in shards if shard}:
        # Most models count their shards from one, and some from zero.
        first = 0 if f"{stem}-00000-of-{count}.safetensors" in paths else 1
        yield from (f"{stem}-{first + n:05}-of-{count}.safetensors" for n in range(int(count)))


def _read_object(path: Path) -> dict[str, Any]:
    # As strict as the engine, which gets these bytes unchanged: it takes no BOM and no UTF-16.
    try:
        document = json.loads(read_bytes(path, _MAX_JSON_BYTES).decode())
    except (ValueError, RecursionError) as error:
        cause = "it is not UTF-8" if isinstance(error, UnicodeDecodeError) else error
        raise InputError(
            f"{path} is not JSON that the engine can read: {cause}",
            next_step="Correct it, and save it as UTF-8 without a BOM.",
        ) from None
    if not isinstance(document, dict):
        raise InputError(f"{path} is not a JSON object")
    return document


def _check_whole(path: Path, size: int) -> None:
    with path.open("rb") as file:
        start = file.read(len(_LFS_POINTER))
        if start == _LFS_POINTER:
            raise InputError(
                f"{path} is a Git LFS pointer, not the file itself",
                next_step="Run `git lfs install` and `git lfs pull` in the clone.",
            )
        if path.suffix != ".safetensors":
            return
        needed = 8 + int.from_bytes(start[:8], "little")
        if size and (start[8:9] != b"{" or needed > _MAX_JSON_BYTES):
            return  # no header that states a length; the engine judges the rest
        file.seek(8)
        needed += _tensor_bytes(file.read(needed - 8))
    if size < needed:
        raise InputError(
            f"{path} is cut short: {size:,} of at least {needed:,} bytes", next_step=_FETCH_AGAIN
        )


def _tensor_bytes(header: bytes) -> int:
    """How much data a safetensors header promises; nothing, if it is not whole itself."""
    try:
        tensors = json.loads(header)
        return max(int(tensors[name]["data_offsets"][1]) for name in tensors if name != "__metadata__")
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
        return 0


def read_blocks(path: Path, size: int, advance: Advance) -> Iterator[memoryview]:
    """The file's `size` bytes. Each block is valid until the next."""
    buffer = memoryview(bytearray(_BLOCK_BYTES))
    try:
        with path.open("rb", buffering=0) as file:
            while size >= 0 and (count := file.readinto(buffer)):
                size -= count
                yield buffer[:count]
                advance(count)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if size:
        raise changed_while_read(path)


def changed_while_read(path: Path) -> InputError:
    return InputError(
        f"{path} changed while it was being read",
        next_step="Wait until the training run, download or copy has finished, and try again.",
    )
