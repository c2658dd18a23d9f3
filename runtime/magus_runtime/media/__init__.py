"""The one loader through which all media enters, and the writer through which it leaves."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from magus_runtime.media.animation import Animation
from magus_runtime.media.clips import Audible, Watchable
from magus_runtime.media.document import Document, Tiff, tiff_pages
from magus_runtime.media.files import Kind, MediaError, MediaPath, open_file
from magus_runtime.media.picture import Picture, as_displayed, is_animation, open_image
from magus_runtime.media.saving import data_url, save_media
from magus_runtime.media.subtitles import Subtitles, open_subtitles, subtitle_format

if TYPE_CHECKING:  # PyAV is imported only when a file needs it
    from magus_runtime.media.recording import SoundFile, VideoFile

__all__ = [
    "Document",
    "Kind",
    "MediaError",
    "MediaPath",
    "Perceivable",
    "Picture",
    "Subtitles",
    "count_pixels",
    "data_url",
    "media_kind",
    "open_media",
    "save_media",
]

Perceivable = Picture | Audible | Watchable | Subtitles


def open_media(
    path: MediaPath, *, encoding: str | None = None, device: str = "cpu"
) -> "Picture | Document | Animation | SoundFile | VideoFile | Subtitles":
    """Reads a file by its content, whatever its name. Raises `MediaError`.

    `encoding` is for subtitles. On a `device` such as "cuda", DALI decodes video if installed.
    """
    with open_image(path) as image:
        if image is not None:
            if len(pages := tiff_pages(image)) > 1:
                return Tiff(path, pages)
            return Animation(path, image) if is_animation(image) else Picture(as_displayed(image))
    if subtitle_format(path):
        return open_subtitles(path, encoding)
    if pdf := _open_pdf(path):
        return pdf
    from magus_runtime.media.recording import open_recording

    return open_recording(path, device if device.startswith("cuda") and has_dali() else None)


def media_kind(path: MediaPath) -> Kind:
    """From the headers alone. Raises `MediaError` for all that can be told from there."""
    return _outline(path)[0]


def count_pixels(path: MediaPath) -> int:
    """Those that `open_media` would hold, so 0 unless it is a still. As cheap as `media_kind`."""
    return _outline(path)[1]


def has_dali() -> bool:
    return find_spec("nvidia") is not None and find_spec("nvidia.dali") is not None


def _open_pdf(path: MediaPath) -> Document | None:
    with open_file(path) as file:
        if b"%PDF-" not in file.read(1024):  # viewers allow that much before the header
            return None
    from magus_runtime.media.pdf import Pdf

    return Pdf(path)


def _outline(path: MediaPath) -> tuple[Kind, int]:
    with open_image(path) as image:
        if image is not None:
            if len(pages := tiff_pages(image)) > 1:
                return Tiff(path, pages).kind, 0
            return ("video", 0) if is_animation(image) else ("image", image.width * image.height)
    if subtitle_format(path):
        return "subtitles", 0
    if _open_pdf(path):
        return "document", 0
    from magus_runtime.media.container import open_container

    with open_container(path) as container:
        return "video" if container.video else "audio", 0
