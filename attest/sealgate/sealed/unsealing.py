"""Decrypts a sealed model into memory."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from io import FileIO
from pathlib import Path
from types import MappingProxyType
from typing import Self

from cryptography.cobblestone import Cobblestone256Decryptor
from cryptography.exceptions import InvalidTag

from sealgate.errors import SealgateError
from sealgate.sealed import checks, cipher, memfd
from sealgate.sealed.hashing import BackgroundHash, InlineHash
from sealgate.sealed.layout import open_stored, reading
from sealgate.sealed.manifest import Manifest, ModelFile
from sealgate.sealed.memory import check_memory
from sealgate.sealed.survey import survey
from sealgate.sealed.workers import Advance, Progress, default_threads, for_each_file


class UnsealedModel:
    """Owns the plaintext. Its memory is freed once this and every other holder have closed it."""

    def __init__(self, descriptors: dict[str, int]) -> None:
        self._descriptors = descriptors

    @property
    def descriptors(self) -> Mapping[str, int]:
        """Each relative path's sealed memfd. Empty after `close`."""
        return MappingProxyType(self._descriptors)

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def unseal(
    folder: Path,
    manifest: Manifest,
    key: bytes,
    *,
    threads: int | None = None,
    progress: Progress | None = None,
) -> UnsealedModel:
    """Every file of `manifest`, authenticated and hashed, or none. To cancel, raise from `progress`."""
    threads = threads or default_threads()
    check_memory(manifest)
    memfd.reserve(len(manifest.files) + threads)
    survey(folder, manifest, key)
    descriptors: dict[str, int] = {}
    model = UnsealedModel(descriptors)

    def keep(file: ModelFile, block: memoryview) -> None:
        memfd.write_all(descriptors[file.path], block)

    try:
        for file in manifest.files:
            descriptors[file.path] = memfd.create()
        _decrypt_files(folder, manifest, key, keep, threads, progress)
        for descriptor in descriptors.values():
            memfd.freeze(descriptor)
    except BaseException as error:
        model.close()
        if isinstance(error, OSError):
            raise SealgateError(f"cannot keep the unsealed model in memory: {error.strerror}") from None
        raise
    return model


def check_model(folder: Path, manifest: Manifest, key: bytes, *, progress: Progress | None = None) -> None:
    """Makes every check of `unseal` but keeps nothing, so it runs on any system and in little memory."""
    survey(folder, manifest, key)
    _decrypt_files(folder, manifest, key, lambda file, block: None, default_threads(), progress)


def _decrypt_files(
    folder: Path,
    manifest: Manifest,
    key: bytes,
    keep: Callable[[ModelFile, memoryview], None],
    threads: int,
    progress: Progress | None,
) -> None:
    # A file that is about two threads' share of the work gets two threads.
    two_shares = 1.9 * manifest.total_bytes / threads
    large = {file.path for file in manifest.files if file.size > two_shares}

    def decrypt_file(file: ModelFile, advance: Advance) -> None:
        decryptor = cipher.decryptor(key, manifest.digest, file.path)
        with (
            closing(BackgroundHash() if file.path in large else InlineHash()) as sha256,
            open_stored(folder, file.stored_name) as stored,
        ):
            for block in _plaintext(stored, file, decryptor, sha256):
                keep(file, block)
                advance(len(block))

    for_each_file(manifest.files, decrypt_file, threads=threads - len(large), progress=progress)


def _plaintext(
    stored: FileIO, file: ModelFile, decryptor: Cobblestone256Decryptor, sha256: InlineHash
) -> Iterator[memoryview]:
    """Blocks that are each valid until the next. The file is genuine only if they end without an error."""
    name = file.stored_name
    try:
        for sealed in _sealed_blocks(stored, file):
            buffer = sha256.buffer()
            block = buffer[: decryptor.update_into(sealed, buffer)]
            sha256.update(block)
            yield block
        last = memoryview(decryptor.finalize())
    except InvalidTag:
        raise checks.TAMPERED.error(f"{name} as it was sealed", "bytes that fail authentication") from None
    sha256.update(last)
    # Whoever holds the key can encrypt anything; only the hash ties the plaintext to the attested digest.
    if sha256.digest() != file.sha256:
        raise checks.TAMPERED.error(f"the manifest's SHA-256 for {name}", "other contents")
    yield last


def _sealed_blocks(stored: FileIO, file: ModelFile) -> Iterator[memoryview]:
    """The header, then whole chunks at a time, which the cipher takes without copying them."""
    buffer = memoryview(bytearray(cipher.SEALED_BLOCK_BYTES))
    left = cipher.sealed_size(file.size)
    wanted = cipher.HEADER_BYTES
    with reading(file.stored_name):
        while left and (count := stored.readinto(buffer[:wanted])):
            yield buffer[:count]
            left -= count
            wanted = min(left, len(buffer))
