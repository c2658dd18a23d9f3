"""A bundle's manifest, and the check of its files. docs/formats.md describes the format."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal, Self

import xxhash
from pydantic import BaseModel

from magus.validation import read_text, validate
from magus_engines.errors import InputError
from magus_engines.storage.cache import Bundled, EngineCache, digest_of

FORMAT = 1
MANIFEST_FILE, PROFILE_FILE, ENGINES_FOLDER = "bundle.json", "profile.toml", "engines"


def checksum(path: Path) -> str:
    """Not SHA-256, which would take longer than the first answer."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


class ManifestEntry(BaseModel):
    size_bytes: int
    xxh128: str


class Manifest(BaseModel):
    format: Literal[1]
    magus: str
    files: dict[str, ManifestEntry]
    weights: dict[str, str]  # a model's folder -> the digest that its engines are keyed by

    @classmethod
    def read(cls, folder: Path) -> Self:
        if not (path := folder / MANIFEST_FILE).exists():
            raise InputError(
                f"the folder {folder} has no {MANIFEST_FILE}, so it is no bundle; "
                "give a profile's file, or what `magus export` wrote"
            )
        try:
            data = json.loads(read_text(path, "the manifest"))
        except json.JSONDecodeError as error:
            raise _damaged(folder, f"{MANIFEST_FILE} is not JSON ({error})") from None
        match data:
            case {"format": int(version)} if version > FORMAT:
                raise InputError(
                    f"bundle {folder} has format {version}, newer than {FORMAT}; upgrade magus"
                )
        return validate(cls, data, f"bundle {folder} is damaged: in {MANIFEST_FILE}, ")

    def verify(self, folder: Path) -> None:
        """A large file is read once on each machine, and again if it changes."""
        cache = EngineCache(limit_bytes=0)

        def verify_file(name: str) -> None:
            path, wanted = folder / name, self.files[name]
            hint = " (to change a setting, extend the bundle)" if name == PROFILE_FILE else ""
            try:
                if (size_bytes := path.stat().st_size) != wanted.size_bytes:
                    sizes = f"{size_bytes:,} bytes, not {wanted.size_bytes:,}"
                    raise _damaged(folder, f"{name} has {sizes}{hint}")
                if cache.notes.digest(path, checksum, "xxh128") != wanted.xxh128:
                    raise _damaged(folder, f"{name} does not match its checksum{hint}")
            except OSError as error:
                raise _damaged(folder, f"cannot read {name} ({error.strerror})") from error

        with ThreadPoolExecutor() as threads:
            list(threads.map(verify_file, self.files))

    def digest(self, subfolder: str) -> str:
        """Of the files in it, wherever the bundle lies."""
        inside = (name for name in self.files if name.startswith(f"{subfolder}/"))
        return digest_of({name: self.files[name].xxh128 for name in inside})

    def bundled(self, folder: Path) -> Bundled:
        digests = {folder / name: digest for name, digest in self.weights.items()}
        return Bundled(folder / ENGINES_FOLDER, digests)


def _damaged(folder: Path, cause: str) -> InputError:
    return InputError(f"bundle {folder} is damaged: {cause}; copy it or export it again")
