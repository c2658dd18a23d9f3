"""An inference runtime for multi-agent multimodal search. `docs/python.md` is the reference."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from magus.api import Magus, MagusWarning
    from magus.api.conversation import Answer, ParseError
    from magus.library import Hit, IndexedFile
    from magus.pipeline.chapters import Chapter
    from magus.result import Result
    from magus_engines.errors import InputError, MagusError
    from magus_runtime.media import MediaError, open_media
    from magus_runtime.media.clips import Cue

__all__ = [
    "Answer", "Chapter", "Cue", "Hit", "IndexedFile", "InputError", "Magus", "MagusError",
    "MagusWarning", "MediaError", "ParseError", "Result", "open_media",
]  # fmt: skip

# Imported on first use, so that `magus --help` does not wait for torch.
_HOMES = {
    "Answer": "magus.api.conversation",
    "Chapter": "magus.pipeline.chapters",
    "Cue": "magus_runtime.media.clips",
    "Hit": "magus.library",
    "IndexedFile": "magus.library",
    "InputError": "magus_engines.errors",
    "Magus": "magus.api",
    "MagusError": "magus_engines.errors",
    "MagusWarning": "magus.api",
    "MediaError": "magus_runtime.media",
    "ParseError": "magus.api.conversation",
    "Result": "magus.result",
    "open_media": "magus_runtime.media",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'magus' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
