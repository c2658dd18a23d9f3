"""Reading a frame that has print on it, such as a slide."""

import re
from collections.abc import Sequence
from dataclasses import replace

from PIL import Image

from magus.agents.reasoning.answering import AnswerAgent
from magus.agents.reasoning.default_search import DefaultSearch
from magus.agents.symphony.context import Moment, Span
from magus.agents.symphony.guided.context import Finding, GuidedContext
from magus.agents.symphony.visual_perception import printed_in, slides_in
from magus.pipeline.pages import Page
from magus.pipeline.perception import frame_label
from magus.pipeline.step_inputs import StepInputs
from magus.pipeline.trace import RequestTrace
from magus_runtime.auxiliary import ocr
from magus_runtime.concurrency import in_thread
from magus_runtime.llm.client import RemoteError
from magus_runtime.llm.messages import Part
from magus_runtime.media import Picture
from magus_runtime.multimodal.pieces import Media

_MIN_SUPPORT = 0.5
_HEADING = re.compile(r"\b(title|head(ing|line)) (of|on)\b.{0,30}\bslide\b", re.IGNORECASE)


async def quote_screen(context: GuidedContext, moment: Moment) -> Finding | None:
    """All the print on the range's best frame, if it has any."""
    if context.options or not (context.has("perception") and ocr.is_installed()):
        return None
    read, lines = await printed_in(context, moment)
    if _HEADING.search(context.text):
        span = Span(moment.recording, moment.times_s[0], moment.times_s[0] + 1e-3)
        lines = [s.heading for s, _ in await slides_in(context, [span]) if s.heading] or lines
    supports = [1.0] if context.is_instant else None  # else the critic checks that it is the one
    return Finding("\n".join(lines), None, [read], [], supports=supports) if lines else None


async def read_screen(
    context: GuidedContext, moment: Moment, seen: Sequence[Part]
) -> Finding | None:
    """None unless the print on the range's best frame answers the question."""
    search, recording = context.search, moment.recording
    is_wanted = search.detail == "high" or (search.detail, search.expansion) == ("auto", "auto")
    frames = context.frame_budget.afford((recording, time_s) for time_s in moment.times_s[:1])
    if not (is_wanted and frames and context.has("perception")):
        return None
    ((_, time_s),), shown = frames, await context.frame_budget.show(frames)
    media = next(part for part in shown[frames[0]] if isinstance(part, Media))

    def page_of_frame() -> Page:
        picture = Picture(Image.fromarray(recording.source.frames_at([time_s])[0]))
        return Page.of_picture(recording.name, picture, media, lambda: picture)

    page = await in_thread(page_of_frame)
    if not (page.has_fine_print or search.detail == "high"):
        return None
    parts = [*context.short_media, frame_label(time_s), media]
    inputs = StepInputs(
        kinds=frozenset(["video"]), parts=parts, pages=[page], history=context.history
    )
    trace = RequestTrace()  # its nodes are not Symphony's
    agent = AnswerAgent(context.model, trace, search, context.question, inputs, "perception")
    closer = DefaultSearch(agent, context.perception)
    try:
        with context.trace.timing("long video: reading the screen"):
            searched = await closer.run(context.expires_at)
    except RemoteError as error:
        context.note_failure(error)
        return None
    context.trace.backends |= trace.backends
    if not (closer.look.readings and closer.look.has_print):
        return None

    node, (best, _) = searched.nodes[searched.best], closer.look.best()
    # A clock or a logo in a corner must not answer for the scene.
    needs_its_words = bool(context.options) or context.form.asks_when
    is_printed = bool(context.options) or (best.support or 0) >= _MIN_SUPPORT
    if not is_printed or (needs_its_words and not closer.look.has_question_words):
        return None
    context.trace.warn(*trace.warnings)
    context.trace.is_cut_off |= trace.is_cut_off
    context.is_scored &= node.score is not None
    (read, *_), text = searched.evidence, closer.look.quoted_text
    moment = replace(moment, why=read.why, box=read.box, subject="")
    return Finding(node.text, node.score or 0.5, [moment], [*seen, f"\n{text}"], node.notes)
