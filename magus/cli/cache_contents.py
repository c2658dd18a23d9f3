"""All that magus keeps on disk, as `magus cache` lists and clears it."""

import re
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from magus.profile import Profile
from magus.profiles import load_profile
from magus.server.uploads import Uploads
from magus_engines.storage import digest_notes
from magus_engines.storage.cache import EngineCache, FolderCache, cache_dir, size_of
from magus_engines.storage.files import make_private
from magus_runtime.index import store

_MIB, _GIB = 2**20, 2**30

Part = dict[str, Any]


def survey(profile: Profile) -> dict[str, Part]:
    engines = EngineCache(int(profile.runtime.engine_cache_gib * _GIB))
    indexes = store.IndexStore(int(profile.runtime.index_cache_gib * _GIB))
    uploads, notes = Uploads(profile.serve), _notes()
    make_private(notes.root)
    return {
        "engines": _part(engines.root, engines.limit_bytes, _folders(engines) + _files(_timings())),
        "indexes": _part(indexes.root, indexes.limit_bytes, _folders(indexes)),
        "uploads": _part(
            uploads.root, int(profile.serve.upload_quota_gib * _GIB), _uploaded(uploads)
        ),
        "notes": _part(notes.root, None, _folders(notes) + _files(_databases())),
    }


def describe(report: dict[str, Part]) -> str:
    lines = []
    for name, part in report.items():
        limit = f" of {part['limit_bytes'] / _MIB:,.0f}" if part["limit_bytes"] is not None else ""
        size = f"{part['size_bytes'] / _MIB:,.1f}{limit} MiB"
        lines.append(f"{name}: {len(part['entries'])} in {part['path']}, {size}")
        lines += [
            f"  {entry['last_used'][:10]} {entry['size_bytes'] / _MIB:7.1f} MiB  "
            f"{entry['kind']}  {_printable(entry['source'] or '')}"
            for entry in part["entries"]
            if "kind" in entry
        ]
    return "\n".join(lines)


def clear(part: str | None) -> tuple[int, int]:
    """The bytes that were freed, and those that are still in use."""
    profile = load_profile("small")

    def size_bytes() -> int:
        return sum(it["size_bytes"] for name, it in survey(profile).items() if part in (None, name))

    before_bytes = size_bytes()
    if part in (None, "uploads"):
        Uploads(profile.serve).clear()
    if part in (None, "indexes"):
        store.IndexStore(0).clear()
    parts = {"engines": (EngineCache(0), _timings()), "notes": (_notes(), _databases())}
    for name, (cache, files) in parts.items():
        if part in (None, name):
            cache.clear()
            for path in files:
                path.unlink(missing_ok=True)
    return before_bytes - (after_bytes := size_bytes()), after_bytes


def _notes() -> FolderCache:
    """The first release kept each digest in a folder."""
    return FolderCache(0, cache_dir() / "notes")


def _databases() -> list[Path]:
    return list(_notes().root.glob(f"{digest_notes.FILE}*"))


def _timings() -> list[Path]:
    """TensorRT's measurements of its kernels."""
    return list(EngineCache(0).root.glob(f"{'[0-9a-f]' * 64}.timings"))


def _part(root: Path, limit_bytes: int | None, entries: list[Part]) -> Part:
    size_bytes = sum(entry["size_bytes"] for entry in entries)
    return {
        "path": str(root),
        "size_bytes": size_bytes,
        "limit_bytes": limit_bytes,
        "entries": entries,
    }


def _entry(size_bytes: int, used_at: float) -> Part:
    last_used = datetime.fromtimestamp(used_at).astimezone().isoformat("T", "seconds")
    return {"size_bytes": size_bytes, "last_used": last_used}


def _folders(cache: FolderCache) -> list[Part]:
    is_indexes = isinstance(cache, store.IndexStore)
    return [
        _entry(size_bytes, used_at) | (store.describe(path) if is_indexes else {})
        for used_at, size_bytes, path in reversed(cache.folders())
    ]


def _files(paths: list[Path]) -> list[Part]:
    return [_entry((stat := path.stat()).st_size, stat.st_mtime) for path in paths]


def _uploaded(uploads: Uploads) -> list[Part]:
    """With what is on its way in, or was left by a kill."""
    records, entries = {about["id"]: about for about in uploads.all()}, []
    for path in reversed(uploads.stored()):
        about = records.get(path.name, {"kind": "unlisted", "filename": None})
        with suppress(FileNotFoundError):
            size_bytes = size_of(path) if path.is_dir() else path.stat().st_size
            named = {"id": path.name, "kind": about["kind"], "source": about["filename"]}
            entries.append(_entry(size_bytes, path.stat().st_mtime) | named)
    return entries


def _printable(name: str) -> str:
    """A client chose it, and must not steer the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", "?", name)
