"""Copies a plain model into memory. What is hashed is what the engine gets, whatever the disk does later."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from sealgate.errors import InputError
from sealgate.sealed import checks, memfd
from sealgate.sealed.loaded import UnsealedModel, filling
from sealgate.sealed.manifest import Manifest, ModelFile
from sealgate.sealed.memory import check_memory
from sealgate.sealed.source import check_configuration, check_contents, list_source, read_blocks
from sealgate.sealed.workers import Advance, Progress, default_threads, for_each_file


def unhashed(sizes: Mapping[str, int]) -> Manifest:
    """Good for its paths and sizes only."""
    return Manifest(tuple(ModelFile(path=path, size=size, sha256=bytes(32)) for path, size in sizes.items()))


def list_plain(folder: Path) -> Manifest:
    """The files that sealing would take, not yet hashed. It refuses what sealing refuses."""
    source = list_source(folder)
    check_contents(folder, source)
    return unhashed({file.path: file.size for file in source.files})


def copy_plain(folder: Path, listed: Manifest, progress: Progress | None) -> tuple[UnsealedModel, Manifest]:
    """The listed files, and the manifest of the bytes that were read."""
    check_memory(listed)
    memfd.reserve(len(listed.files) + default_threads())

    def copy(file: ModelFile, advance: Advance) -> ModelFile:
        sha256 = hashlib.sha256()
        for block in read_blocks(folder / file.path, file.size, advance):
            sha256.update(block)
            memfd.write_all(model.descriptors[file.path], block)
        return file.model_copy(update={"sha256": sha256.digest()})

    with filling([file.path for file in listed.files]) as model:
        return model, Manifest(tuple(for_each_file(listed.files, copy, progress=progress)))


def load_plain(folder: Path, progress: Progress | None = None) -> tuple[UnsealedModel, Manifest]:
    model, manifest = copy_plain(folder, list_plain(folder), progress)
    try:
        # Again, on the copies: the disk may have shown other bytes the first time.
        copies = {path: Path(f"/proc/self/fd/{number}") for path, number in model.descriptors.items()}
        check_configuration(folder, copies, folder, copies=copies)
    except BaseException:
        model.close()
        raise
    return model, manifest


def reload_plain(folder: Path, manifest: Manifest, progress: Progress | None = None) -> UnsealedModel:
    """The very bytes of `manifest`, or none."""
    try:
        model, found = copy_plain(folder, manifest, progress)
    except InputError as error:
        raise checks.CHANGED.error(f"the files of {manifest.digest}", error) from None
    for attested, now in zip(manifest.files, found.files, strict=True):
        if attested != now:
            model.close()
            raise checks.CHANGED.error(f"{attested.path} as it was attested", "other contents")
    return model
