"""What every reader shares: opening a file, the limits, and the words of a refusal."""

import os
from collections.abc import Sequence
from contextvars import ContextVar
from pathlib import Path
from stat import S_ISREG
from typing import BinaryIO, Literal

from magus_engines.errors import InputError
from magus_runtime.concurrency import check_cancelled

MAX_PIXELS = 120_000_000  # above the 108-megapixel photos of phones
MAX_FRAME_PIXELS = 36_000_000  # above 8K
MAX_DURATION_S = 12 * 3600
MAX_PAGES = 2000
MAX_BYTES = 64 * 2**30

TOO_LARGE = f"it has too many pixels; scale it to at most {MAX_PIXELS // 10**6} megapixels"
FRAMES_TOO_LARGE = "its frames have too many pixels; scale it to at most 8K"
TOO_LONG = f"it is longer than {MAX_DURATION_S // 3600} hours; cut it into parts"
TOO_MANY_PAGES = f"it has more than {MAX_PAGES:,} pages; cut it into parts"
CHANGED = "it has changed since it was opened; open it again"
OUTSIDE = "it is outside the folders that are served, or is a link that leads out of them"
FELL_BACK = "was decoded by PyAV on the CPU, because DALI could not"

MediaPath = str | os.PathLike[str]
Kind = Literal["image", "document", "audio", "video", "subtitles"]

# Real paths. In a context that sets them no other media is opened, not even subtitles by a link.
readable_folders = ContextVar[Sequence[Path] | None]("readable_folders", default=None)


class MediaError(InputError):
    """A file could not be read as media. The message names the file and the cause."""


def open_file(path: MediaPath) -> BinaryIO:
    """Opens a regular file that has something in it, or raises `MediaError`."""
    check_cancelled()
    try:
        file = Path(path)
        folders = readable_folders.get()
        if folders is not None and not is_under(Path(os.path.realpath(file)), folders):
            cause = OUTSIDE  # before the stat, which would tell whether it exists
        elif not S_ISREG((status := file.stat()).st_mode):
            cause = "it is a folder, a pipe or a device; name a file"
        elif status.st_size == 0:
            cause = "it is empty; save or copy it again"
        elif status.st_size > MAX_BYTES:
            cause = f"it is larger than {MAX_BYTES >> 30} GiB; cut it into parts"
        else:
            # By descriptor, which leaves a decoder no name to guess the format from.
            return os.fdopen(os.open(file, os.O_RDONLY), "rb")
    except (OSError, ValueError) as error:  # ValueError: a NUL in the name
        cause = f"{getattr(error, 'strerror', error)}; check the path and its permissions"
    raise unreadable(path, cause)


def is_under(path: Path, folders: Sequence[Path]) -> bool:
    """By the names alone."""
    return any(map(path.is_relative_to, folders))


def unreadable(path: MediaPath, cause: str) -> MediaError:
    return MediaError(f"cannot read {os.fspath(path)!r}: {cause}")


def cut_off(path: MediaPath, duration_s: float) -> str:
    return (
        f"{os.fspath(path)!r} is cut off, so only its first {duration_s:.1f} s were read; "
        "copy it again if there should be more"
    )
