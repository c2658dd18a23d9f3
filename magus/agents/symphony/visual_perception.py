"""The Visual Perception agent. By its ranges, `inspect` is each of the paper's three tools."""

import json
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from PIL import Image

from magus.agents.replies import evenly, quoted
from magus.agents.symphony import prompts
from magus.agents.symphony.context import Moment, QuestionContext, Span
from magus.agents.symphony.observation import Observation, named
from magus.agents.symphony.retrieval import scenes_of
from magus.pipeline.slides import Slide
from magus.pipeline.transcript import PAGE_BYTES, passages
from magus_runtime.auxiliary import ocr
from magus_runtime.concurrency import in_own_thread, in_thread
from magus_runtime.index.keywords import matches, search_terms
from magus_runtime.llm.messages import Part
from magus_runtime.media import Picture
from magus_runtime.media.clips import clock

_MAX_LISTED, _MAX_READ, _MAX_QUOTED = 100, 12, 30  # scenes, scenes and slides


async def inspect(context: QuestionContext, query: str, spans: Sequence[Span]) -> Observation:
    """A frame a second where the budget allows, and first of all one of each scene."""
    budget, scenes = context.frame_budget, [scene for span in spans for scene in scenes_of(span)]
    total_s = sum(scene.end_s - scene.start_s for scene in scenes)
    wanted = max(context.settings.look_frames, len(scenes), math.ceil(total_s))
    if not (num_frames := int(min(wanted, budget.max_per_call, budget.num_left)) * bool(scenes)):
        return Observation("There are no frames to see: the budget is spent, or this is a sound.")
    picked = evenly(scenes, num_frames)
    lengths_s = np.cumsum([0, *(scene.end_s - scene.start_s for scene in picked)])
    extra = np.diff(np.round(lengths_s / lengths_s[-1] * (num_frames - len(picked))))
    moments = [context.stretch(*s, "", 1 + int(n)) for s, n in zip(picked, extra, strict=True)]

    parts: list[Part] = [*context.short_media]
    for moment, frames in zip(moments, await context.show_each(moments, num_frames), strict=True):
        parts += [f"\n\nScene from {moment.range}:", *frames]
    for span in spans:
        parts += await said_during(context, span, 2 * PAGE_BYTES // len(spans))
    prompt = context.prompt(parts, "\n" + prompts.INSPECTION.format(query=quoted(query)))
    reply = await context.model.client("perception").generate(prompt, context.search.answer_tokens)
    heading = f"Saw {num_frames} frames, of {len(picked)} of the {len(scenes)} scenes there."
    seen = [Moment(*span, [], f"inspected in {num_frames} frames") for span in spans]
    return Observation(f"{heading}\n{json.dumps(reply.text.strip(), ensure_ascii=False)}", seen)


async def list_scenes(context: QuestionContext, query: str, spans: Sequence[Span]) -> Observation:
    lines = []
    for span in spans:
        recording = span.recording
        for number, scene in enumerate(scenes_of(Span(recording, 0, recording.duration_s)), 1):
            if scene.start_s < span.end_s and scene.end_s > span.start_s:
                lines.append(f"Scene {number}: {named(context, scene)}")
    rest = [f"And {len(lines) - _MAX_LISTED} more."] * (len(lines) > _MAX_LISTED)
    return Observation("\n".join(lines[:_MAX_LISTED] + rest) or "There are no frames.")


async def read(context: QuestionContext, query: str, spans: Sequence[Span]) -> Observation:
    """Slides come from the index, those with the query's words first. Other scenes are read now."""
    slides = await slides_in(context, spans)
    texts = [slide.screen.text for slide, _ in slides]
    having = [match.number for match in await in_thread(matches, texts, search_terms(query))]
    picked = [*dict.fromkeys([*having, *evenly(range(len(slides)), _MAX_QUOTED)])][:_MAX_QUOTED]
    lines, moments = [f"Read {len(picked)} of {len(slides)} slides."] * bool(slides), []
    for slide, moment in (slides[place] for place in sorted(picked)):
        text = quoted(" / ".join(line.text for line in slide.screen.lines))
        lines.append(f"Slide {slide.number}, {named(context, moment)}: {text}")
        moments.append(moment)

    def is_on_slides(scene: Span) -> bool:
        shown_s = sum(max(0, moment.shared_s(scene)) for _, moment in slides)
        return 2 * shown_s > scene.end_s - scene.start_s

    scenes = [scene for span in spans for scene in scenes_of(span) if not is_on_slides(scene)]
    if scenes or not slides:
        lines.append(f"Read {min(len(scenes), _MAX_READ)} of {len(scenes)} scenes.")
    for scene in evenly(scenes, _MAX_READ):
        moment, printed = await printed_in(context, context.stretch(*scene, "", 1))
        lines.append(f"{named(context, scene)}: {quoted(' / '.join(printed))}")
        moments += [moment] * bool(printed)
    return Observation("\n".join(lines), moments)


async def slides_in(context: QuestionContext, spans: Sequence[Span]) -> list[tuple[Slide, Moment]]:
    """Each with its range, whose frame has the most of its print."""
    found = []
    for recording in dict.fromkeys(span.recording for span in spans):
        with context.trace.paused():
            slides = await in_own_thread(recording.slides, context.indexer, context.trace)
        for slide in slides:
            times_s, why = [slide.screen.time_s], _reads(slide.screen.text)
            moment = Moment(recording, slide.start_s, slide.end_s, times_s, why)
            found += [(slide, moment)] * any(moment.shared_s(span) > 0 for span in spans)
    return found


async def printed_in(context: QuestionContext, moment: Moment) -> tuple[Moment, list[str]]:
    """The lines on its first frame, and the moment with those as its reason."""

    def recognize() -> list[str]:
        (pixels,) = moment.recording.source.frames_at(moment.times_s[:1])
        lines = context.perception.recognizer.recognize(Picture(Image.fromarray(pixels)))
        return [line.text for line in lines]

    printed = await in_thread(recognize)
    context.trace.backends["ocr"] = ocr.BACKEND
    return replace(moment, why=_reads(" ".join(printed))), printed


def _reads(text: str) -> str:
    return f"reads {quoted(text[:200])}"


async def said_during(context: QuestionContext, span: Span, max_bytes: int) -> list[Part]:
    transcript = span.recording.transcript
    if not (cues := transcript.during(span.start_s, span.end_s) if transcript else []):
        return []
    said, *rest = await in_thread(passages, cues, max(max_bytes, 200), math.inf)
    until = f" (only up to {clock(said.end_s)})" * bool(rest)
    text = json.dumps(said.text, ensure_ascii=False)
    return [f"\n\nSaid from {named(context, span)}{until}: {text}"]
