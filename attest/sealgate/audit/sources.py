"""The logs that the given paths lead to, in folders or in archives."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from sealgate.audit.export_format import MANIFEST_FILE, Manifest, read_manifest, unpack
from sealgate.audit.logs import log_folders, skipped_links
from sealgate.errors import Failure, InputError
from sealgate.log.lines import RECORDS_FILE
from sealgate.log.merkle import Tree


@dataclass(frozen=True)
class Source:
    folder: Path
    shown: Path  # differs for an archive, which is read from a temporary folder
    manifest: Manifest | None = None
    frontiers: tuple[Tree, ...] = ()

    def worded(self, failure: Failure) -> Failure:
        real, shown = str(self.folder), str(self.shown)
        return replace(
            failure,
            expected=failure.expected.replace(real, shown),
            observed=failure.observed.replace(real, shown),
        )


class Sources:
    def __init__(self, paths: Iterable[Path], cleanup: ExitStack) -> None:
        self._folders: list[Path] = []
        self._excerpts: list[Source] = []
        self.manifests: list[Manifest] = []
        given = list(dict.fromkeys(paths))
        for path in given:
            if path.is_file() and path.name != RECORDS_FILE:
                folder = Path(cleanup.enter_context(TemporaryDirectory(prefix="sealgate-audit-")))
                unpack(path, folder)
                self._add_archive(folder, path)
            elif (path / MANIFEST_FILE).is_file():
                self._add_archive(path, path)
            elif next(log_folders(path), None) is None:
                raise InputError(
                    f"{path} holds no audit log",
                    next_step="Give a folder with a records.jsonl in or below it, or an exported archive.",
                )
            else:
                self._folders.append(path)
        self.skipped_links = skipped_links(given)

    def _add_archive(self, folder: Path, shown: Path) -> None:
        manifest = read_manifest(folder, shown)
        self.manifests.append(manifest)
        for name in sorted({each.relative_to(folder).as_posix() for each in log_folders(folder)}):
            trees = tuple(frontier.tree for frontier in manifest.logs.get(name, ()))
            self._excerpts.append(Source(folder / name, shown / name, manifest, trees))
        for name in manifest.logs:
            if not (folder / name / RECORDS_FILE).is_file():
                raise InputError(f"{shown} lacks {name}/{RECORDS_FILE}, which its {MANIFEST_FILE} lists")

    def __iter__(self) -> Iterator[Source]:
        """Looks afresh each time, since a running broker adds folders."""
        found: dict[Path, Source] = {}
        for path in self._folders:
            for folder in log_folders(path):
                found.setdefault(folder.resolve(), Source(folder, folder))
        return iter([*found.values(), *self._excerpts])
