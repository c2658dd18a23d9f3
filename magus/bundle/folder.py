"""Where a bundle is written: it appears whole or not at all, and replaces no file of the user's."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path

from magus.bundle.manifest import MANIFEST_FILE, Manifest
from magus_engines.errors import InputError, MagusError, first_line


@contextmanager
def publishing(out: Path) -> Iterator[Path]:
    """A folder to fill, which takes the name `out` once it is whole and on the disk."""
    _require_replaceable(out)
    work = out.with_name(f".{out.name}.partial")
    try:
        work.mkdir(parents=True, exist_ok=True)
        lock = os.open(work, os.O_RDONLY)
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}; choose another --out") from error
    with ExitStack() as stack:
        stack.callback(os.close, lock)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another export is writing {out}; wait for it to end") from None
        stack.callback(shutil.rmtree, work, ignore_errors=True)
        draft, previous = work / "draft", work / "previous"
        if previous.exists() and not out.exists():  # a kill came between the two renames
            previous.rename(out)
        for leftover in work.iterdir():
            shutil.rmtree(leftover)
        try:
            draft.mkdir()
            yield draft
            for path in filter(Path.is_file, draft.rglob("*")):
                with path.open("rb") as file:
                    os.fsync(file)
            _require_replaceable(out)
            if out.exists():
                out.rename(previous)
            draft.rename(out)
        except MagusError:
            raise
        except Exception as error:  # each library reports a full disk in its own way
            raise MagusError(f"cannot export to {out}: {first_line(error)}") from error


def require_same_models(out: Path, draft: Path) -> None:
    """Far from a network, the bundle that is replaced may hold a model's only copy."""
    for model in out.glob("models/*/"):
        if any(model.iterdir()) and not (draft / model.relative_to(out)).exists():
            raise InputError(
                f"{model} would be lost, since this export lacks that model; "
                "include it, or choose another --out"
            )


def _require_replaceable(out: Path) -> None:
    """Only an empty folder is, or a bundle with nothing of the user's in it."""
    if not out.exists():
        return
    if out.is_mount() or Path.cwd().is_relative_to(out):
        raise InputError(f"{out} is in use as a folder; give --out a new folder inside it")
    ours = set[str]()
    if (out / MANIFEST_FILE).exists():
        try:
            ours = {MANIFEST_FILE, *Manifest.read(out).files}
        except InputError:
            raise InputError(
                f"{out} has a damaged or newer {MANIFEST_FILE}, so its files cannot be told from "
                "yours; delete the folder, or choose another --out"
            ) from None
    files = (path for path in chain([out], out.rglob("*")) if not path.is_dir())
    if stray := next((p for p in files if p.relative_to(out).as_posix() not in ours), None):
        raise InputError(f"{stray} is no part of a bundle and would be lost; choose another --out")
