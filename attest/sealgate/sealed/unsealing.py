"""Decrypts a sealed model into memory."""

from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

from cryptography.cobblestone import Cobblestone256Decryptor
from cryptography.exceptions import InvalidTag

from sealgate.sealed import checks, cipher, memfd
from sealgate.sealed.hashing import BackgroundHash, InlineHash
from sealgate.sealed.loaded import UnsealedModel, filling
from sealgate.sealed.manifest import Manifest, ModelFile
from sealgate.sealed.memory import check_memory
from sealgate.sealed.stores import Store, StoredFile, as_store
from sealgate.sealed.survey import survey
from sealgate.sealed.workers import Advance, Progress, for_each_file


def unseal(
    place: Path | Store,
    manifest: Manifest,
    key: bytes,
    *,
    threads: int | None = None,
    progress: Progress | None = None,
) -> UnsealedModel:
    """Every file of `manifest`, authenticated and hashed, or none. To cancel, raise from `progress`."""
    store = as_store(place)
    threads = threads or store.threads()
    check_memory(manifest)
    memfd.reserve(len(manifest.files) + threads)
    survey(store, manifest, key, progress)

    def keep(file: ModelFile, block: memoryview) -> None:
        memfd.write_all(model.descriptors[file.path], block)

    with filling([file.path for file in manifest.files]) as model:
        _decrypt_files(store, manifest, key, keep, threads, progress)
    return model


def check_model(
    place: Path | Store, manifest: Manifest, key: bytes, *, progress: Progress | None = None
) -> None:
    """Makes every check of `unseal` but keeps nothing, so it runs on any system and in little memory."""
    store = as_store(place)
    survey(store, manifest, key, progress)
    _decrypt_files(store, manifest, key, lambda file, block: None, store.threads(), progress)


def _decrypt_files(
    store: Store,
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
            store.open(file.stored_name, lambda: advance(0)) as stored,
        ):
            for block in _plaintext(stored, file, decryptor, sha256):
                keep(file, block)
                advance(len(block))

    for_each_file(manifest.files, decrypt_file, threads=threads - len(large), progress=progress)


def _plaintext(
    stored: StoredFile, file: ModelFile, decryptor: Cobblestone256Decryptor, sha256: InlineHash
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


def _sealed_blocks(stored: StoredFile, file: ModelFile) -> Iterator[memoryview]:
    """The header, then whole chunks at a time, which the cipher takes without copying them."""
    buffer = memoryview(bytearray(cipher.SEALED_BLOCK_BYTES))
    left = cipher.sealed_size(file.size)
    wanted = cipher.HEADER_BYTES
    while left and (count := stored.fill(buffer[:wanted])):
        yield buffer[:count]
        left -= count
        wanted = min(left, len(buffer))
