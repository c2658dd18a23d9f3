"""Frames with print on them, such as slides: finding one by its number or words, and reading it."""

import re
from collections.abc import Sequence
from dataclasses import replace

from PIL import Image

from magus.agents.reasoning.answering import AnswerAgent
from magus.agents.reasoning.default_search import DefaultSearch
from magus.agents.symphony.context import Moment
from magus.agents.symphony.guided.context import Finding, GuidedContext
from magus.agents.symphony.guided.question_form import subject_terms
from magus.agents.symphony.guided.times import TimeWindow, named_slide, without_times
from magus.agents.symphony.visual_perception import printed_in, slides_in
from magus.pipeline.pages import Page
from magus.pipeline.perception import frame_label
from magus.pipeline.step_inputs import StepInputs
from magus.pipeline.trace import RequestTrace
from magus_runtime.auxiliary import ocr
from magus_runtime.concurrency import in_thread
from magus_runtime.index.keywords import matches
from magus_runtime.llm.client import RemoteError
from magus_runtime.llm.messages import Part
from magus_runtime.media import Picture
from magus_runtime.multimodal.pieces import Media

_MIN_SUPPORT = 0.5
_MIN_COVERAGE, _MAX_LEADS = 0.5, 2
_SLIDE = re.compile(r"\bslides?\b", re.IGNORECASE)


async def slide_window(context: GuidedContext) -> TimeWindow | None:
    """Of the slide that the question numbers, when it is first shown."""
    number = named_slide(context.text)
    videos = [span for span in context.spans if span.recording.frames]
    if not (number and videos and ocr.is_installed()):
        return None
    slides = [slide for slide, _ in await slides_in(context, videos[:1])]
    count = max((slide.number for slide in slides), default=0)
    for slide in slides:
        if slide.number == (number if number > 0 else count):
            return TimeWindow(slide.start_s, slide.end_s, slide_s=slide.screen.time_s)
    context.trace.warn(f"that slide was not found; {count} could be told apart")
    return None


async def slides_with_its_words(context: GuidedContext) -> list[Moment]:
    """If the question speaks of a slide. The best first, each with its other showings."""
    terms = subject_terms(_SLIDE.sub("", without_times(context.topic)))
    if not (terms and _SLIDE.search(context.topic) and ocr.is_installed()):
        return []
    slides = await slides_in(context, context.spans)
    # A slide is named by its heading, which therefore counts twice.
    texts = [f"{slide.heading} {slide.screen.text}" for slide, _ in slides]
    found = (await in_thread(matches, texts, terms))[:_MAX_LEADS]
    leads = []
    for slide, lead in (slides[n] for n, coverage in found if coverage >= _MIN_COVERAGE):
        same = (m for s, m in slides if s.number == slide.number and m.recording is lead.recording)
        leads.append(replace(lead, repeats=[moment for moment in same if moment is not lead]))
    return leads


async def quote_screen(context: GuidedContext, moment: Moment) -> Finding | None:
    """All the print on the range's best frame, if it has any."""
    if context.options or not (context.has("perception") and ocr.is_installed()):
        return None
    read, lines = await printed_in(context, moment)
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
