"""Files that appear whole or not at all, and the one rule for what a command may replace.

A command replaces only files that it wrote itself and that are unchanged since, and only once its new result is whole.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO

from macsplat_ns.errors import InputError

PREFIX = ".mac-splat"  # of the records, and of the folders in which results are staged
SHARED_RECORD = f"{PREFIX}.json"  # version 0.1's, for `reconstruct` and `render` alike
COPY_SPLAT_ADVICE = "work on a copy of the splat in another directory"  # for commands that write beside their input


@dataclass(frozen=True)
class Output:
    """Where one result goes. The folder may also hold other results, and the user's own files."""

    folder: Path
    owner: str
    """The command, with the result's name if it can put several in one folder."""
    overwrite: bool = False
    extends: bool = False
    """Add to the earlier result, and keep those of its files that are not written again."""
    relocation_advice: str = "choose another --output"
    """For error messages: how the user of this command can make it write elsewhere."""

    @property
    def record(self) -> Path:
        """The name and digest of each file that was written. Each owner has its own, so they need no lock."""
        return self.folder / f"{PREFIX}-{self.owner}.json"

    def check(self, names: Iterable[str] = (), patterns: Iterable[str] = ()) -> set[str]:
        """Refuse whatever is in the way of these files, and return the earlier result's files.

        Call it before the work. Glob `patterns` stand for the names that only the work will tell.
        """
        if not os.access(nearest := self._find_existing_ancestor(self.folder), os.W_OK):
            raise InputError(f"Cannot write in {nearest}. Make it writable, or {self.relocation_advice}.")
        names, patterns = list(names), list(patterns)
        for parent in {Path(name).parent for name in names + patterns}:
            self._find_existing_ancestor(self.folder / parent)
        for pattern in patterns:
            names += sorted(path.relative_to(self.folder).as_posix() for path in self.folder.glob(pattern))
        recorded = {name: digest for name, digest in self._recorded().items() if name in names or not self.extends}
        earlier = _unchanged(self.folder, recorded)
        for name in names:
            if name not in earlier and os.path.lexists(self.folder / name):
                cause = "has changed since it was written" if name in recorded else "is not on record as this command's"
                raise InputError(
                    f"Writing to {self.folder} would replace your {name}, which {cause}. "
                    f"Move it, or {self.relocation_advice}."
                )
        if earlier and not self.overwrite:
            first = next((name for name in names if name in earlier), min(earlier))
            raise InputError(f"{self.folder / first} already exists. Pass --overwrite, or {self.relocation_advice}.")
        return earlier

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """An empty folder to write in. If the block ends well, its files take the earlier result's place."""
        nearest = self._find_existing_ancestor(self.folder)
        try:
            with TemporaryDirectory(prefix=f"{PREFIX}-", dir=nearest) as scratch:
                (new := Path(scratch, "new")).mkdir()
                yield new
                self._move_in(new, Path(scratch, "old"))
        except OSError as error:
            # A failed write names no file, or a staged one, which means nothing to the user.
            if (path := error.filename2 or error.filename) and f"{PREFIX}-" not in str(path):
                raise
            raise InputError(f"Cannot write in {self.folder}: {error.strerror or error}.") from error

    def adopt(self, names: Iterable[str]) -> None:
        """Record files that the caller knows to be its own, though they were written with no record."""
        write_whole(self.record, _encode_record(self.folder, names, {}))

    def _find_existing_ancestor(self, directory: Path) -> Path:
        """Return `directory` or its nearest ancestor that exists. Raise an InputError if that is a file."""
        ancestor = next(path for path in (directory, *directory.absolute().parents) if os.path.lexists(path))
        if not ancestor.is_dir():
            raise InputError(f"{ancestor} is not a folder. Move it, or {self.relocation_advice}.")
        return ancestor

    def _recorded(self) -> dict[str, str]:
        return {name: digest for record in self._records() for name, digest in _read_record(record).items()}

    def _records(self) -> list[Path]:
        shared = self.folder / SHARED_RECORD
        shared_owner = "reconstruct" if "splat.ply" in _read_record(shared) else "render"
        return [shared, self.record] if self.owner == shared_owner else [self.record]

    def _move_in(self, new: Path, old: Path) -> None:
        names = [path.relative_to(new).as_posix() for path in sorted(new.rglob("*")) if path.is_file()]
        earlier = self.check(names)  # the folder may have changed during the work
        (new / self.record.name).write_bytes(_encode_record(new, names, self._recorded() if self.extends else {}))
        if earlier:  # a power cut must not take both results
            for name in (*names, self.record.name):
                with (new / name).open("r+b") as file:
                    os.fsync(file.fileno())
        with ExitStack() as undo:
            for name in (*earlier, *(record.name for record in self._records() if record.exists())):
                _move(self.folder / name, old / name, undo)
            for name in (self.record.name, *names) if self.folder.exists() else ["."]:
                _move(new / name, self.folder / name, undo)
            undo.pop_all()
        for name in earlier - set(names):
            for parent in Path(name).parents[:-1]:
                with suppress(OSError):  # unless it is empty
                    (self.folder / parent).rmdir()


def written_files(folder: Path) -> set[str]:
    """What any of our commands wrote there, and has not been changed since."""
    return {name for record in folder.glob(f"{PREFIX}*.json") for name in _unchanged(folder, _read_record(record))}


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def replacing(path: Path, partial: Path) -> Iterator[IO[bytes]]:
    """The file `partial`, which becomes `path` if the block ends well. For files in folders that are ours alone."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    except OSError as error:
        if error.errno and not error.filename:  # as with a full disk
            error.filename = str(path.parent)
        raise
    finally:
        with suppress(OSError):
            partial.unlink()


def write_whole(path: Path, contents: bytes, partial: Path | None = None) -> None:
    """Through a kill, a power cut or a full disk, `path` stays as it was or has all the contents."""
    try:
        with replacing(path, partial or path.with_name(f".{path.name}.partial")) as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error


def _encode_record(folder: Path, names: Iterable[str], kept: dict[str, str]) -> bytes:
    return (json.dumps(kept | {name: file_digest(folder / name) for name in names}, indent=2) + "\n").encode()


def _read_record(path: Path) -> dict[str, str]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _unchanged(folder: Path, record: dict[str, str]) -> set[str]:
    """Links are the user's, and so is whatever lies outside the folder."""
    found = set()
    for name, digest in record.items():
        path = folder / name
        is_inside = not path.is_symlink() and path.resolve().is_relative_to(folder.resolve())
        if is_inside and path.is_file() and file_digest(path) == digest:
            found.add(name)
    return found


def _move(source: Path, target: Path, undo: ExitStack) -> None:
    def move_back() -> None:
        if not source.exists():
            target.rename(source)

    for parent in reversed(target.parents):
        if not parent.exists():
            parent.mkdir()
            undo.callback(parent.rmdir)
    undo.callback(move_back)  # first, because a signal can come right after the move
    source.rename(target)
