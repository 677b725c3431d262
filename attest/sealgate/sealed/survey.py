"""A quick look at each sealed file's length and header, which tells most kinds of damage apart."""

from typing import NamedTuple

from cryptography.exceptions import InvalidTag

from sealgate.errors import Failure, Refusal, raise_if_any
from sealgate.sealed import checks, cipher
from sealgate.sealed.manifest import Manifest, ModelFile
from sealgate.sealed.stores import Store, read_up_to
from sealgate.sealed.workers import Advance, Progress, for_each_file

_MAX_FAILURES_SHOWN = 5
_OF_THE_WHOLE_STORE = (checks.STORE_UNREACHABLE.id, checks.STORE_DENIED.id, checks.STORE_REGION.id)


class _Found(NamedTuple):
    file: ModelFile
    size: int
    header: bytes


def survey(store: Store, manifest: Manifest, key: bytes, progress: Progress | None) -> None:
    """Raises for whatever can be seen to be wrong without decrypting."""
    if len(key) != cipher.KEY_BYTES:
        raise checks.WRONG_KEY.error(f"a key of {cipher.KEY_BYTES} bytes", f"{len(key)} bytes")
    found = _find_files(store, manifest, progress)
    whole = [_opens(key, manifest, entry.file, entry.header) for entry in found]
    suspects = [
        (entry, opens)
        for entry, opens in zip(found, whole, strict=True)
        if not opens or entry.size != cipher.sealed_size(entry.file.size)
    ]
    failures = [_diagnose(key, manifest, entry, opens) for entry, opens in suspects[:_MAX_FAILURES_SHOWN]]
    if not any(whole) and all(failure.id == checks.TAMPERED.id for failure in failures):
        raise checks.WRONG_KEY.error(
            f"the key of {manifest.digest}",
            f"one that opens neither {found[0].file.stored_name} nor any other",
        )
    raise_if_any(failures)


def _find_files(store: Store, manifest: Manifest, progress: Progress | None) -> list[_Found]:
    def look(file: ModelFile, advance: Advance) -> _Found | Failure:
        try:
            with store.open(file.stored_name, lambda: advance(0), first_bytes=cipher.HEADER_BYTES) as stored:
                return _Found(file, stored.size(), read_up_to(stored, cipher.HEADER_BYTES))
        except Refusal as error:
            if error.failures[0].id in _OF_THE_WHOLE_STORE:
                raise
            return error.failures[0]

    seen = for_each_file(manifest.files, look, threads=store.threads(), progress=progress)
    raise_if_any([each for each in seen if isinstance(each, Failure)][:_MAX_FAILURES_SHOWN])
    return [each for each in seen if isinstance(each, _Found)]


def _opens(key: bytes, manifest: Manifest, file: ModelFile, header: bytes) -> bool:
    """Whether the header commits to this key, model and path."""
    try:
        cipher.decryptor(key, manifest.digest, file.path).update(header)
    except InvalidTag:
        return False
    return len(header) == cipher.HEADER_BYTES


def _diagnose(key: bytes, manifest: Manifest, entry: _Found, opens: bool) -> Failure:
    name, size = entry.file.stored_name, cipher.sealed_size(entry.file.size)
    if not opens:
        for other in manifest.files:
            if _opens(key, manifest, other, entry.header):
                return checks.SWAPPED_FILE.failure(name, f"the contents of {other.stored_name}")
    if entry.size != size:
        check = checks.TRUNCATED if entry.size < size else checks.TAMPERED
        return check.failure(f"{size:,} bytes in {name}", f"{entry.size:,} bytes")
    return checks.TAMPERED.failure(f"{name} as it was sealed", "an altered header, or one for another key")
