"""A Hugging Face checkpoint, from the hub or a folder, read as it is."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from magus_engines.errors import ModelError, first_line
from magus_engines.storage.cache import EngineCache, digest_of
from magus_engines.utils.pretrained import loading_cause
from magus_engines.utils.progress import own_progress
from magus_engines.weights.formats import parse_quantization
from magus_engines.weights.quantization import Quantization

_INDEX_FILE = "model.safetensors.index.json"
_HUB_FILES = ["*.json", "*.jinja"]
_PROMPTING_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "chat_template.json"),
    *("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json"),
    "generation_config.json",
)
_PUBLISHED_PRECISIONS = {"int4": "calibrated", "fp8": "FP8"}
_NO_GGUF = "it is in GGUF, which magus does not read; name the original, in safetensors"
# What users take for a checkpoint, by a file that gives it away.
_MISTAKES = {
    "adapter_config.json": "it is only an adapter; merge it into its base model, and name that",
    "*.gguf": _NO_GGUF,
    "pytorch_model*.bin": "its weights are pickled; save them as safetensors",
    "snapshots/*/config.json": "it is the hub's cache; give the model's name on the hub",
}
_HUB_SUBFOLDERS = ["*/*"]  # exports and other formats of the same weights
_PROBE_S = 3


class _Stored(NamedTuple):
    path: Path
    name: str  # in the file
    shape: tuple[int, ...]


class CheckpointFiles:
    """A subclass reads the configuration, and so refuses other architectures."""

    setting: ClassVar[str]  # the profile's key that names it

    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self.folder = folder
        self._is_outline = False

    @classmethod
    def open(cls, name: str) -> Self:
        """A folder, or a hub model. One that is already downloaded needs no network."""
        checkpoint = cls.local(name)
        if checkpoint and not _is_folder(name) and not cached_listing(name):
            _complete(name, cls.setting, revision=checkpoint.folder.name)
            checkpoint = cls.local(name)
        if checkpoint:
            return checkpoint
        shards = [path.name for path in cls.outline(name)._weight_files]
        return cls(name, _snapshot(name, cls.setting, _HUB_FILES + shards))

    @classmethod
    def outline(cls, name: str) -> Self:
        """Enough to refuse a model before its gigabytes: its configuration and tensors' shapes."""
        if (checkpoint := cls.local(name)) is None:
            files = ["config.json", "adapter_config.json", _INDEX_FILE]
            checkpoint = cls(name, _snapshot(name, cls.setting, files))
            checkpoint._is_outline = True
        return checkpoint

    @classmethod
    def local(cls, name: str) -> Self | None:
        """The checkpoint, if opening it would download nothing."""
        if _is_folder(name):
            return cls(name, Path(os.path.expanduser(name)))
        with suppress(ModelError):
            checkpoint = cls(name, _snapshot(name, cls.setting, _HUB_FILES, local_files_only=True))
            needed = [checkpoint.folder / "tokenizer.json", *checkpoint._weight_files]
            if all(path.exists() for path in needed):  # the download was not cut short
                return checkpoint
        return None

    @property
    def file_names(self) -> list[str]:
        """Of all that magus reads."""
        weights = [str(path.relative_to(self.folder)) for path in self._weight_files]
        return [*filter(self.has, ("config.json", _INDEX_FILE, *_PROMPTING_FILES)), *weights]

    @cached_property
    def quantization(self) -> Quantization | None:
        """From config.json alone. A format that magus does not read is refused."""
        return parse_quantization(self.name, self.json("config.json"))

    def canonical_name(self, stored_name: str) -> str | None:
        """What magus calls a tensor of the files, or None if it has no use for it."""
        return stored_name

    def has(self, file_name: str) -> bool:
        return (self.folder / file_name).exists()

    def text(self, file_name: str) -> str:
        try:
            return (self.folder / file_name).read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise self.damaged(file_name, error) from error

    def json(self, file_name: str) -> dict[str, Any]:
        try:
            return json.loads(self.text(file_name))
        except json.JSONDecodeError as error:
            raise self.damaged(file_name, error) from error

    def has_tensor(self, name: str) -> bool:
        return name in self._tensors

    def tensor(self, name: str) -> Tensor:
        """Memory-mapped: only the pages that are read take up memory."""
        stored = self._stored(name)
        with safe_open(stored.path, framework="pt") as file:
            return file.get_tensor(stored.name)

    def tensors(self, names: Iterable[str]) -> dict[str, Tensor]:
        """Those that it has. Each file is opened once: its header may list thousands of experts."""
        wanted = sorted((self._tensors[name], name) for name in names if self.has_tensor(name))
        found: dict[str, Tensor] = {}
        for path, own in groupby(wanted, lambda pair: pair[0].path):
            with safe_open(path, framework="pt") as file:
                found |= {name: file.get_tensor(stored.name) for stored, name in own}
        return found

    def shape(self, name: str) -> tuple[int, ...]:
        return self._stored(name).shape

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Of all that `tensor` offers, read from the files' headers alone."""
        return {name: stored.shape for name, stored in self._tensors.items()}

    def digest(self, cache: EngineCache) -> str:
        """Of the configuration and the content of the weights in use, wherever they lie."""
        if cache.bundled and self.folder in cache.bundled.digests:
            return cache.bundled.digests[self.folder]
        weights = [self._remembered_digest(path, cache) for path in self._weight_files]
        return digest_of(self.json("config.json"), weights)

    def prompting_digest(self) -> str:
        """Of the files that decide how text and media become the model's input."""
        return digest_of({name: self.text(name) for name in _PROMPTING_FILES if self.has(name)})

    @cached_property
    def _weight_files(self) -> list[Path]:
        if not self.has(_INDEX_FILE):
            return [self.folder / "model.safetensors"]
        files = self.json(_INDEX_FILE)["weight_map"].items()
        in_use = {file for name, file in files if self.canonical_name(name)}
        return [self.folder / file for file in sorted(in_use)]

    @cached_property
    def _tensors(self) -> dict[str, _Stored]:
        found = {}
        for path in self._weight_files:
            for stored_name, shape in self._shapes_in(path).items():
                if name := self.canonical_name(stored_name):
                    found[name] = _Stored(path, stored_name, shape)
        return found

    def _shapes_in(self, path: Path) -> dict[str, tuple[int, ...]]:
        if self._is_outline:
            with _fetching(self.name, self.setting):
                return hub_shapes(self.name, path.name)
        try:
            return file_shapes(path)
        except (OSError, SafetensorError) as error:
            raise self.damaged(path.name, error) from error

    def _stored(self, name: str) -> _Stored:
        if not self.has_tensor(name):
            raise self.lacks(name)
        return self._tensors[name]

    def _remembered_digest(self, path: Path, cache: EngineCache) -> str:
        names = sorted(name for name, stored in self._tensors.items() if stored.path == path)

        def digest(_: Path) -> str:
            return digest_of({name: tensor_digest(self.tensor(name)).hex() for name in names})

        return cache.notes.digest(path, digest, names)

    def lacks(self, name: str) -> ModelError:
        return ModelError(f"model {self.name} lacks the weight {name}; use a whole checkpoint")

    def damaged(self, file_name: str, error: Exception) -> ModelError:
        is_missing = isinstance(error, FileNotFoundError)
        if is_missing and (
            file_name == "config.json" or not any(self.folder.glob("*.safetensors"))
        ):
            found = (why for files, why in _MISTAKES.items() if any(self.folder.glob(files)))
            if mistake := next(found, _NO_GGUF if self.name.lower().endswith("gguf") else None):
                return ModelError(f"cannot run model {self.name}: {mistake}")
        cause = "it is missing" if is_missing else first_line(error)
        return ModelError(
            f"cannot read {file_name} of model {self.name}: {cause}; "
            f"put a whole Hugging Face checkpoint with safetensors weights in {self.folder}"
        )


def require_precision(checkpoint: CheckpointFiles, precision: str) -> None:
    """magus rounds only to int8 itself: to 4 bits without calibration, it gave wrong answers."""
    own = checkpoint.quantization and checkpoint.quantization.precision
    if precision in _PUBLISHED_PRECISIONS and precision != own:
        raise ModelError(
            f"{precision} needs {_PUBLISHED_PRECISIONS[precision]} weights, and model "
            f"{checkpoint.name} has none; name a checkpoint in {precision}, or set the "
            f"precision to {own or 'int8'}"
        )


def file_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    with safe_open(path, framework="pt") as file:
        return {name: tuple(file.get_slice(name).get_shape()) for name in file.offset_keys()}


def hub_shapes(model: str, file_name: str) -> dict[str, tuple[int, ...]]:
    """Fetches only the safetensors file's header."""
    from huggingface_hub import parse_safetensors_file_metadata

    tensors = parse_safetensors_file_metadata(model, file_name).tensors
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def cached_listing(model: str) -> list[str]:
    """The files of its cached revision, downloaded or not. Empty if the hub was never asked."""
    from huggingface_hub import errors, get_cached_repo_tree

    try:
        return [file.path for file in get_cached_repo_tree(model)]
    except errors.CachedRepoTreeNotFoundError:
        return []


def _complete(name: str, setting: str, revision: str) -> None:
    """Another program may have cached a model without its chat template or its stop tokens.

    Only the hub can tell, and its listing is then kept. Without the hub, what is there must do.
    """
    from huggingface_hub import HfApi

    with suppress(ModelError), _fetching(name, setting):
        HfApi().model_info(name, revision=revision, timeout=_PROBE_S)  # a listing retries for long
        _snapshot(name, setting, _HUB_FILES, revision=revision)


def _is_folder(name: str) -> bool:
    return Path(os.path.expanduser(name)).is_dir()


def _snapshot(
    name: str,
    setting: str,
    patterns: list[str],
    local_files_only: bool = False,
    revision: str | None = None,
) -> Path:
    from huggingface_hub import snapshot_download

    if (path := Path(os.path.expanduser(name))).is_file():
        remedy = _NO_GGUF if path.suffix == ".gguf" else "it is a file; name the folder around it"
        raise ModelError(f"model {name!r} is not a folder: {remedy}")
    if name.startswith(("/", ".", "~")):
        raise ModelError(f"model {name!r} is not a folder; check the path ({setting})")
    with _fetching(name, setting):
        folder = snapshot_download(
            name,
            revision=revision,
            allow_patterns=patterns,
            ignore_patterns=_HUB_SUBFOLDERS,
            local_files_only=local_files_only,
        )
    return Path(folder)


@contextmanager
def _fetching(name: str, setting: str) -> Iterator[None]:
    try:
        with own_progress(name):
            yield
    except Exception as error:  # the hub's errors and its HTTP client's share no other base
        raise ModelError(
            f"model {name!r} is not a folder and could not be fetched from the Hugging Face hub "
            f"({loading_cause(error)}); check its name ({setting}), and your access to the hub"
        ) from error


def tensor_digest(tensor: Tensor, *context: object) -> bytes:
    """SHA-256 of a host tensor's type, shape and content, and of some JSON values."""
    digest = hashlib.sha256(digest_of(str(tensor.dtype), tensor.shape, context).encode())
    digest.update(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.digest()
