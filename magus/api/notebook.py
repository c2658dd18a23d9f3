"""An answer as HTML of a bounded size, with its pictures inside it."""

import base64
import io
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from html import escape
from itertools import chain, islice
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

from magus.api.attachments import Attachment, Scratch
from magus.result import Artifact, Evidence, Result
from magus_engines.errors import InputError
from magus_runtime.media import Document, Picture, media_kind, open_media
from magus_runtime.media.clips import clock_range
from magus_runtime.media.layout import Box
from magus_runtime.media.saving import MIME_TYPES

_MAX_FIGURES, _MAX_WARNINGS = 8, 8
_MAX_TEXT_CHARS, _MAX_CAPTION_CHARS = 20_000, 300
_MAX_PLAYED_BYTES = 2 * 2**20  # of all generated videos and sounds
_LARGE_PX, _SMALL_PX = 512, 256


def as_html(result: Result, media: Sequence[Attachment], names: Mapping[Attachment, str]) -> str:
    """`media` are the question's own. A file that has gone meanwhile is only named."""
    with Scratch().staging(list(names)) as staged:
        staged.write()
        paths, opened = {name: staged[each] for each, name in names.items()}, cache(open_media)

        def found(evidence: Evidence) -> str:
            times = "-".join(clock_range(evidence.start_s, evidence.end_s))
            place = f"page {evidence.page}" if evidence.page else times
            caption = f"{evidence.file}, {place} ({evidence.score:.2f}): {evidence.why}"
            with suppress(InputError):
                source = opened(paths.get(evidence.file, evidence.file))
                return _figure(_image(_shown(source, evidence), _LARGE_PX, evidence.box), caption)
            return _figure("", caption)

        def given(each: Attachment) -> str:
            with suppress(InputError):
                if media_kind(staged[each]) == "image":
                    return _figure(_image(open_media(staged[each]), _SMALL_PX), names[each])
            return ""

        cited = {evidence.file for evidence in result.evidence}
        made = (_made(each, _MAX_PLAYED_BYTES / len(result.artifacts)) for each in result.artifacts)
        others = filter(None, (given(each) for each in media if names[each] not in cited))
        figures = "".join(islice(chain(made, map(found, result.evidence), others), _MAX_FIGURES))
    notes = [f"warning: {warning}" for warning in result.warnings[:_MAX_WARNINGS]]
    if (num_left := len(result.artifacts) + len(result.evidence) - _MAX_FIGURES) > 0:
        notes.append(f"{num_left} more in artifacts and evidence")
    if result.confidence is not None:
        notes.append(f"confidence {result.confidence:.2f}")
    return (
        f"<div>{_text(result.text, _MAX_TEXT_CHARS)}"
        f'<div style="display: flex; flex-wrap: wrap; gap: 1em; margin: .5em 0">{figures}</div>'
        f"<small>{''.join(map(_text, notes))}</small></div>"
    )


def _text(text: str, max_chars: int = _MAX_CAPTION_CHARS) -> str:
    """In `pre`, where a notebook takes no dollar sign for mathematics."""
    text = text[:max_chars] + "…" * (len(text) > max_chars)
    text = escape(text.encode(errors="replace").decode())  # a file's name may be no valid Unicode
    return f'<pre style="white-space: pre-wrap; font: inherit; margin: 0">{text}</pre>'


def _figure(content: str, caption: str) -> str:
    caption = f"<figcaption><small>{_text(caption)}</small></figcaption>"
    return f'<figure style="margin: 0; max-width: {_LARGE_PX}px">{content}{caption}</figure>'


def _made(artifact: Artifact, max_bytes: float) -> str:
    content, path, kind = "", Path(artifact.path), artifact.modality
    with suppress(InputError, OSError):
        if kind == "image":
            content = _image(open_media(path), _LARGE_PX)
        elif path.stat().st_size <= max_bytes:
            url = _data_url(MIME_TYPES[kind], path.read_bytes())
            content = f'<{kind} controls style="max-width: 100%" src="{url}"></{kind}>'
    return _figure(content, artifact.path)


def _shown(source: Any, evidence: Evidence) -> object:
    if isinstance(source, Document):
        return source.page(evidence.page or 1)
    if source.kind != "video":
        return source
    middle_s = min((evidence.start_s + evidence.end_s) / 2, source.duration_s)
    return Picture(Image.fromarray(source.frames_at([middle_s], _LARGE_PX**2 / 4)[0]))


def _image(picture: object, side_px: int, box: Sequence[float] | None = None) -> str:
    if not isinstance(picture, Picture):
        return ""
    image = Image.fromarray(picture.crop(Box(), side_px).pixels())
    if box and Box(*box) != Box():  # drawn in, since some viewers strip styles
        edges = [share * side for share, side in zip(box, image.size * 2, strict=True)]
        padded = [edge + by for edge, by in zip(edges, (-3, -3, 3, 3), strict=True)]
        ImageDraw.Draw(image).rectangle(padded, outline="red", width=2)
    image.save(file := io.BytesIO(), "JPEG", quality=80)
    return f'<img alt="" src="{_data_url("image/jpeg", file.getvalue())}">'


def _data_url(mime_type: str, content: bytes) -> str:
    return f"data:{mime_type};base64,{base64.b64encode(content).decode()}"
