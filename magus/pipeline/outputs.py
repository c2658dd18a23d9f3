"""Where a request's files go. None of them takes the place of a user's file."""

import os
import re
from pathlib import Path

from magus.pipeline.trace_page import is_trace
from magus_engines.errors import InputError
from magus_runtime.media import MediaPath, save_media
from magus_runtime.multimodal.processors.base import Source

_STEM_CHARS = 48  # at 4 bytes each, within the 255 of a file name


class Outputs:
    def __init__(self, folder: MediaPath | None = None, trace: MediaPath | None = None) -> None:
        """Refuses now what would fail only after the work."""
        self.folder = Path(os.path.expanduser(folder or ".")).absolute()
        self.trace = None if trace is None else Path(os.path.expanduser(trace)).absolute()
        if folder is not None:  # the default may be read-only, as long as nothing is generated
            self.require_folder()
        if self.trace is not None:
            require_writable(self.trace.parent, "--trace")
            if self.trace.exists() and not is_trace(self.trace):
                raise InputError(f"{self.trace} exists and is no trace; choose another --trace")
            self.trace.parent.mkdir(parents=True, exist_ok=True)

    def require_folder(self) -> None:
        require_writable(self.folder, "--out")

    def save(self, media: Source, description: str) -> Path:
        stem = "-".join(re.findall(r"\w+", description.lower())[:6])[:_STEM_CHARS]
        self.folder.mkdir(parents=True, exist_ok=True)
        return save_media(media, self.folder, stem or "untitled")


def require_writable(folder: Path, flag: str) -> None:
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise InputError(f"{nearest} is not a folder that can be written to; choose another {flag}")
