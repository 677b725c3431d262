import json

import pytest

from sealgate.errors import InputError, NotGenuine
from sealgate.sealed import Manifest, ModelFile, read_manifest
from sealgate.sealed.manifest import MAX_FILES, MAX_MANIFEST_BYTES


def manifest_of(*paths):
    return Manifest(tuple(ModelFile(path=path, size=1, sha256=bytes(32)) for path in paths))


def refusal(folder, data):
    (folder / "manifest.json").write_bytes(data)
    with pytest.raises(NotGenuine) as caught:
        read_manifest(folder)
    (failure,) = caught.value.failures
    return failure


@pytest.mark.parametrize(
    ("paths", "said"),
    [
        (["../config.json"], "leaves the folder"),
        (["a/../../b"], "leaves the folder"),
        (["/config.json"], "leaves the folder"),
        (["..\\config.json"], "Windows"),
        (["C:config.json"], "Windows"),
        (["nul.txt"], "Windows"),
        (["a."], "Windows"),
        ([""], "plain relative"),
        (["a//b"], "plain relative"),
        (["./a"], "plain relative"),
        (["a/"], "plain relative"),
        (["a\nb"], "printable"),
        (["a\0"], "printable"),
        (["\x1b[2J"], "printable"),
        (["a" * 241], "longer"),
        (["a/" * 256 + "a"], "longer"),
        (["a", "a"], "clashes"),
        (["a", "A"], "clashes"),
        (["\u00e9", "e\u0301"], "clashes"),
        (["a", "a.b", "a/b"], "clashes"),
        (["a", "a.sealed/b"], "clashes"),
        (["manifest.json/a"], "clashes"),
    ],
)
def test_bad_paths(tmp_path, paths, said):
    failure = refusal(tmp_path, manifest_of(*paths).to_json())
    assert failure.id == "model.path"
    assert said in failure.observed
    assert failure.observed.isprintable()


@pytest.mark.parametrize(
    "change",
    [
        {"size": 2},
        {"size": -1},
        {"size": 1 << 60},
        {"size": "1"},
        {"size": True},
        {"sha256": "11" * 32},
        {"sha256": "00"},
        {"path": "b"},
        {"path": "\ud800"},
        {"mode": 493},
    ],
)
def test_an_altered_entry(tmp_path, change):
    document = json.loads(manifest_of("a").to_json())
    document["files"][0].update(change)
    assert refusal(tmp_path, json.dumps(document).encode()).id == "model.manifest"


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"[]",
        b"\xff",
        b"[" * 100_000,
        manifest_of("a").to_json()[:-9],
        manifest_of("a").to_json() + b" " * MAX_MANIFEST_BYTES,
        manifest_of("a").to_json().replace(b'"files"', b'"files": [], "more"'),
    ],
    ids=["empty", "list", "binary", "nested", "cut", "large", "unknown-key"],
)
def test_a_malformed_manifest(tmp_path, data):
    assert refusal(tmp_path, data).id == "model.manifest"


@pytest.mark.parametrize("count", [0, MAX_FILES + 1])
def test_too_few_or_too_many_files(tmp_path, count):
    manifest = manifest_of(*map(str, range(count)))
    files = [file.model_dump(mode="json") for file in manifest.files]
    data = json.dumps({"version": 1, "digest": manifest.digest, "files": files}).encode()
    assert "`files`" in refusal(tmp_path, data).observed


def test_the_largest_manifest_is_within_the_size_limit(tmp_path):
    manifest = manifest_of(*(f"{'a' * 240}/{'b' * 240}/{number:030}" for number in range(MAX_FILES)))
    (tmp_path / "manifest.json").write_bytes(manifest.to_json())
    assert read_manifest(tmp_path) == manifest


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_order_and_encoding_do_not_change_the_digest(tmp_path, encoding):
    text = manifest_of("\u6a21\u578b", "a").to_json().decode().replace("\n", "\r\n")
    (tmp_path / "manifest.json").write_bytes(text.encode(encoding))
    assert read_manifest(tmp_path).digest == manifest_of("a", "\u6a21\u578b").digest


def test_a_later_format_asks_for_an_upgrade(tmp_path):
    (tmp_path / "manifest.json").write_text('{"version": 2, "parts": []}')
    with pytest.raises(InputError, match="format 2"):
        read_manifest(tmp_path)


def test_the_wrong_folder_is_bad_input(tmp_path):
    with pytest.raises(InputError, match="not a sealed model"):
        read_manifest(tmp_path)
    with pytest.raises(InputError, match="No such file"):
        read_manifest(tmp_path / "typo")
