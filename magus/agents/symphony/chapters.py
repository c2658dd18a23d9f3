"""A recording's chapters as a tool's result, and as the answer."""

from collections.abc import Sequence

from magus.agents.chapters import listing
from magus.agents.replies import quoted
from magus.agents.symphony.context import Moment, QuestionContext, Span
from magus.agents.symphony.observation import Observation, named
from magus.pipeline.chapters import Chapter
from magus.pipeline.recording import InputRecording

Chapters = dict[InputRecording, list[Chapter]]


async def outline(context: QuestionContext, query: str, spans: Sequence[Span]) -> Observation:
    _, moments = await chapters_of(context, spans)
    return Observation("\n".join(f"{named(context, m)}: {m.why}" for m in moments), moments)


async def chapters_of(context: QuestionContext, spans: Sequence[Span]) -> tuple[str, list[Moment]]:
    """The text and the ranges of those that reach into the spans."""
    found: Chapters = {}
    for recording in dict.fromkeys(span.recording for span in spans):
        own = [span for span in spans if span.recording is recording]
        found[recording] = [
            chapter
            for chapter in await context.chapter_writer.chapters(recording, context.indexer)
            if any(chapter.start_s < end_s and chapter.end_s > start_s for _, start_s, end_s in own)
        ]
    return listing(found), moments_of(found)


def moments_of(found: Chapters) -> list[Moment]:
    return [
        Moment(recording, chapter.start_s, chapter.end_s, [], f"chapter {quoted(chapter.title)}")
        for recording, chapters in found.items()
        for chapter in chapters
    ]
