"""Frames and pages as image content."""

import base64
import io
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import cast

from mcp.types import ContentBlock, ImageContent, TextContent
from PIL import Image

from magus.mcp.folders import printable
from magus_engines.errors import InputError
from magus_runtime.media import Document, Picture, open_media
from magus_runtime.media.clips import Watchable
from magus_runtime.media.files import unreadable
from magus_runtime.media.layout import Box

MAX_PICTURES = 9
_NUM_BY_DEFAULT = 4
_SIDE_PX = 1536  # of a lone picture, about the most that assistants take; several share its area
_END_SLACK_S = 1  # subtitles may outlast their video


def pictures_of(path: Path, times_s: Sequence[float], pages: Sequence[int]) -> list[ContentBlock]:
    """Each after its label. It blocks."""
    source = open_media(path)
    if source.kind not in ("image", "document", "video"):
        raise unreadable(path, f"its kind is {source.kind}, which has no pictures; use transcript")
    if times_s and source.kind != "video":
        raise InputError(f"only a video has times_s, and this file's kind is {source.kind}")
    if pages and source.kind != "document" and (source.kind, *pages) != ("image", 1):
        raise InputError(f"only a document has pages, and this file's kind is {source.kind}")
    if isinstance(source, Picture):
        return [_text(f"{source.width} by {source.height} pixels"), _jpeg(source, 1)]
    if isinstance(source, Document):
        content = list(_pages(source, pages))
    else:
        content = list(_frames(cast(Watchable, source), times_s))
    return content + [_text(f"warning: {warning}") for warning in source.warnings]


def _frames(video: Watchable, times_s: Sequence[float]) -> Iterator[ContentBlock]:
    end_s = video.duration_s
    times_s = times_s or [end_s * (n + 0.5) / _NUM_BY_DEFAULT for n in range(_NUM_BY_DEFAULT)]
    if max(times_s) > end_s + _END_SLACK_S:
        raise InputError(f"the video ends at {end_s:.1f} s, before {max(times_s):g} s")
    frames = video.frames_at([min(time_s, end_s) for time_s in times_s], _SIDE_PX**2 / len(times_s))
    for time_s, pixels in zip(times_s, frames, strict=True):
        yield _text(f"at {round(time_s, 3):.10g} s of {end_s:.1f} s")
        yield _jpeg(Picture(Image.fromarray(pixels)), len(times_s))


def _pages(document: Document, pages: Sequence[int]) -> Iterator[ContentBlock]:
    for number in pages or [1]:
        yield _text(f"page {number} of {document.num_pages}")
        yield _jpeg(document.page(number), len(pages) or 1)


def _text(text: str) -> TextContent:
    return TextContent(type="text", text=printable(text))


def _jpeg(picture: Picture, num_pictures: int) -> ImageContent:
    small = picture.crop(Box(), _SIDE_PX / math.sqrt(num_pictures))
    Image.fromarray(small.pixels()).save(file := io.BytesIO(), "JPEG", quality=80)
    data = base64.b64encode(file.getvalue()).decode()
    return ImageContent(type="image", data=data, mime_type="image/jpeg")
