"""An inference runtime for multi-agent multimodal search. `docs/python.md` is the reference."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from magus.api import Magus
    from magus.result import Result
    from magus_engines.errors import InputError, MagusError
    from magus_runtime.media import MediaError, open_media

__all__ = ["InputError", "Magus", "MagusError", "MediaError", "Result", "open_media"]

# Imported on first use, so that `magus --help` does not wait for torch.
_HOMES = {
    "InputError": "magus_engines.errors",
    "Magus": "magus.api",
    "MagusError": "magus_engines.errors",
    "MediaError": "magus_runtime.media",
    "Result": "magus.result",
    "open_media": "magus_runtime.media",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'magus' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
