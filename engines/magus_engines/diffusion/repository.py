"""A diffusers pipeline's files, in a folder or on the hub. Opening one downloads nothing."""

import json
import math
import os
import re
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub
from huggingface_hub.errors import GatedRepoError

from magus_engines.errors import ModelError
from magus_engines.storage.cache import EngineCache, digest_of, file_digest
from magus_engines.weights.checkpoint import cached_listing, file_shapes, hub_shapes

_INDEX_FILE = "model_index.json"
_SETTINGS_FILE = re.compile(r"[^/]+/[^/]+\.(json|txt|model|jinja)")
# Not the other copies that many repositories hold: fp16, non_ema, ONNX, Flax or a single file.
_WEIGHTS_FILE = re.compile(r"[^/]+/(diffusion_)?(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)")


class Repository:
    def __init__(self, name: str) -> None:
        self.name = name
        self._missing: set[str] = set()
        self._local = Path(os.path.expanduser(name))
        sizes_bytes = self._list_folder() if self._local.is_dir() else self._list_hub()
        if _INDEX_FILE not in sizes_bytes:
            raise FileNotFoundError(f"it has no {_INDEX_FILE}, so it is no diffusers pipeline")
        self._sizes_bytes = {file: sizes_bytes[file] for file in _needed(list(sizes_bytes))}

    @property
    def file_names(self) -> list[str]:
        return list(self._sizes_bytes)

    @property
    def download_bytes(self) -> int:
        return sum(size for file, size in self._sizes_bytes.items() if file in self._missing)

    def stored_bytes(self, component: str) -> int:
        return sum(self._sizes_bytes[file] for file in self._files_of(component))

    @cached_property
    def folder(self) -> Path:
        """Downloads what is missing."""
        if self._local.is_dir():
            return self._local
        folder = huggingface_hub.snapshot_download(self.name, allow_patterns=self.file_names)
        self._missing.clear()
        return Path(folder)

    @cached_property
    def _outline_folder(self) -> Path:
        """The same folder, with no more downloaded than the configurations."""
        if not self._missing:
            return self.folder
        configs = [file for file in self._sizes_bytes if file.endswith("/config.json")]
        patterns = [_INDEX_FILE, *configs]
        return Path(huggingface_hub.snapshot_download(self.name, allow_patterns=patterns))

    @cached_property
    def index(self) -> dict[str, Any]:
        return json.loads((self._outline_folder / _INDEX_FILE).read_text("utf-8-sig"))

    def config(self, component: str) -> dict[str, Any]:
        path = self._outline_folder / component / "config.json"
        return json.loads(path.read_text("utf-8-sig"))

    def require_whole(self) -> None:
        """A download that was cut short leaves a component without its files, or its weights."""
        for component, entry in self.index.items():
            if isinstance(entry, list) and all(entry):  # its library and its class
                files = self._files_of(component)
                is_model = not files or f"{component}/config.json" in files
                if is_model and not any(map(_WEIGHTS_FILE.fullmatch, files)):
                    raise FileNotFoundError(f"files of its {component} are missing")

    def num_weights(self) -> dict[str, int]:
        """By component. Downloads none of them."""
        counts: dict[str, int] = {}
        for file in filter(_WEIGHTS_FILE.fullmatch, self._sizes_bytes):
            count = self._sizes_bytes[file] // 4  # a pickle has no header to read
            if file.endswith(".safetensors"):
                count = sum(map(math.prod, self._shapes_in(file).values()))
            component = file.partition("/")[0]
            counts[component] = counts.get(component, 0) + count
        return counts

    def digest(self, component: str, cache: EngineCache) -> str:
        paths = (self.folder / file for file in self._files_of(component))
        return digest_of([cache.notes.digest(path, file_digest) for path in paths])

    def _shapes_in(self, file: str) -> dict[str, tuple[int, ...]]:
        if file in self._missing:
            return hub_shapes(self.name, file)
        return file_shapes(self._outline_folder / file)

    def _files_of(self, component: str) -> list[str]:
        return [file for file in self._sizes_bytes if file.startswith(f"{component}/")]

    def _list_folder(self) -> dict[str, int]:
        paths = [*self._local.glob(_INDEX_FILE), *self._local.glob("*/*")]
        return {path.relative_to(self._local).as_posix(): path.stat().st_size for path in paths}

    def _list_hub(self) -> dict[str, int]:
        try:
            files = huggingface_hub.snapshot_download(
                self.name, allow_patterns=[_INDEX_FILE, "*/*"], dry_run=True
            )
        except Exception as error:  # without the hub, an earlier download will do
            index = huggingface_hub.try_to_load_from_cache(self.name, _INDEX_FILE)
            if not isinstance(index, str) or _is_cut_short(self.name, Path(index)):
                if any(isinstance(e, GatedRepoError) for e in (error, error.__cause__)):
                    raise ModelError(
                        f"{self.name} is gated; accept its licence at "
                        f"https://huggingface.co/{self.name}, then run `hf auth login`"
                    ) from error
                raise
            self._local = Path(index).parent
            return self._list_folder()
        self._missing = {file.filename for file in files if file.will_download}
        return {file.filename: file.file_size or 0 for file in files}


def _is_cut_short(name: str, index: Path) -> bool:
    """Whether the hub has listed a component's file that its cache lacks."""
    entries = json.loads(index.read_text("utf-8-sig")).items()
    folders = tuple(f"{key}/" for key, entry in entries if isinstance(entry, list) and all(entry))
    files = (file for file in _needed(cached_listing(name)) if file.startswith(folders))
    return not all((index.parent / file).exists() for file in files)


def _needed(files: list[str]) -> list[str]:
    weights = [PurePosixPath(file) for file in files if _WEIGHTS_FILE.fullmatch(file)]
    safe_folders = {path.parent for path in weights if path.suffix == ".safetensors"}
    weights = [p for p in weights if p.suffix == ".safetensors" or p.parent not in safe_folders]
    return sorted([_INDEX_FILE, *filter(_SETTINGS_FILE.fullmatch, files), *map(str, weights)])
