"""`--trace`: a request as one page that needs no other file and runs no script."""

from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path

import jinja2
from PIL import Image

from magus.pipeline.pages import Page
from magus.pipeline.recording import InputRecording
from magus.pipeline.step_inputs import SearchResult, StepInputs
from magus.pipeline.trace import RequestTrace, merged
from magus.result import Evidence, Result
from magus_runtime.media import MediaError, Picture, data_url
from magus_runtime.media.clips import clock

_THUMBNAIL_PIXELS = 320 * 180
_PAGE_PIXELS = 600 * 850
_SIGNATURE = b'<!doctype html>\n<meta name="generator" content="magus trace">'


def is_trace(path: Path) -> bool:
    """Whether a new trace may replace it: it is an earlier one, or empty."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_SIGNATURE)) in (_SIGNATURE, b"")


def render(
    request: str,
    result: Result,
    searches: Mapping[int, SearchResult],
    trace: RequestTrace,
    inputs: StepInputs,
) -> str:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"data_url": data_url, "clock": clock, "thumbnail": _thumbnail}
    environment.filters["page_picture"] = _page_picture
    template = (files("magus.pipeline") / "trace_page.html").read_text("utf-8")
    page = environment.from_string(template).render(
        request=request,
        result=result,
        searches=searches,
        stages={stage: merged(ranges) for stage, ranges in trace.stages.items()},
        recordings={recording.name: recording for recording in inputs.recordings},
        pages={(page.file, page.number): page for page in inputs.pages},
    )
    return page.encode(errors="replace").decode()  # a file's name may be no valid Unicode


def _thumbnail(evidence: Evidence, recording: InputRecording) -> Picture | None:
    if recording.source.kind != "video":
        return None
    try:
        middle_s = (evidence.start_s + evidence.end_s) / 2
        pixels = recording.source.frames_at([middle_s], _THUMBNAIL_PIXELS)[0]
        return Picture(Image.fromarray(pixels))
    except MediaError:  # it was moved meanwhile
        return None


def _page_picture(page: Page) -> Picture | None:
    try:
        return page.load().within(_PAGE_PIXELS)
    except MediaError:  # it was moved meanwhile
        return None
