"""Finding a slide by its number or its words, and counting them."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace

from magus.agents.symphony.context import Moment, Span
from magus.agents.symphony.guided.context import Finding, GuidedContext
from magus.agents.symphony.guided.question_form import subject_terms
from magus.agents.symphony.guided.times import TimeWindow, named_slide, without_times
from magus.agents.symphony.retrieval import Retrieval
from magus.agents.symphony.visual_perception import slides_in
from magus.pipeline.chapters import Chapter
from magus.pipeline.recording import InputRecording
from magus.pipeline.slides import Slide
from magus_runtime.auxiliary import ocr
from magus_runtime.concurrency import in_thread
from magus_runtime.index.keywords import matches

_MIN_COVERAGE, _MIN_UNASKED_COVERAGE, _MAX_LEADS = 0.5, 0.75, 2
_SLIDE = re.compile(r"\bslides?\b", re.IGNORECASE)
_SHOWN = re.compile(
    r"\b(show\w*|appear\w*|display\w*|seen|visible|on screen)\b|\bslide( \w+){0,2}\W*$"
)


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


async def slides_with_its_words(
    context: GuidedContext, retrieval: Retrieval, said_coverage: float
) -> list[Moment]:
    """The best first, each with its other showings.

    Unless the question speaks of a slide, one must have more of its words than the transcript.
    """
    terms, form = subject_terms(_SLIDE.sub("", without_times(context.topic))), context.form
    if not (terms and ocr.is_installed()):
        return []
    spans, least = context.spans, _MIN_COVERAGE
    if not _SLIDE.search(context.topic):
        least = max(_MIN_UNASKED_COVERAGE, math.nextafter(said_coverage, math.inf))
        is_of_a_scene = context.want == "number" or asks_when_shown(context)
        if least > 1 or is_of_a_scene or form.is_of_speech or form.compares or form.is_broad:
            return []
        spans = [span for span in spans if await in_thread(retrieval.has_slides, span.recording)]
    slides = await slides_in(context, spans)
    # A slide is named by its heading, which therefore counts twice.
    texts = [f"{slide.heading} {slide.screen.text}" for slide, _ in slides]
    found = (await in_thread(matches, texts, terms))[:_MAX_LEADS]
    return [_with_repeats(*slides[n], slides) for n, coverage in found if coverage >= least]


async def showings_of_named_slide(context: GuidedContext) -> list[Moment]:
    """If the question asks when the slide of that number is shown."""
    if not (context.window and context.window.slide_s is not None and asks_when_shown(context)):
        return []
    recording, start_s, _ = next(span for span in context.spans if span.recording.frames)
    slides = await slides_in(context, [Span(recording, 0, recording.duration_s)])
    return [_with_repeats(*pair, slides) for pair in slides if pair[0].start_s == start_s]


def _with_repeats(slide: Slide, lead: Moment, slides: Sequence[tuple[Slide, Moment]]) -> Moment:
    same = (m for s, m in slides if s.number == slide.number and m.recording is lead.recording)
    return replace(lead, repeats=[moment for moment in same if moment is not lead])


async def count_slides(context: GuidedContext) -> Finding | None:
    """With the first showing of each."""
    firsts: dict[tuple[InputRecording, int], tuple[Slide, Moment]] = {}
    for slide, moment in await slides_in(context, context.spans) if ocr.is_installed() else ():
        firsts.setdefault((moment.recording, slide.number), (slide, moment))
    if not firsts:
        return None
    lines = [str(Chapter(s.start_s, s.end_s, s.heading)).strip() for s, _ in firsts.values()]
    text = "\n".join([f"{len(lines)} slide{'s' * (len(lines) > 1)}:", *lines])
    moments = [moment for _, moment in firsts.values()]
    return Finding(text, None, moments, [], supports=[1.0] * len(moments))


def asks_when_shown(context: GuidedContext) -> bool:
    """And not for a time that may be printed, as "When is the exam?" does."""
    return context.wants_showings and bool(_SHOWN.search(context.text.lower()))
