"""The Caption agent: it reads a transcript whole, so that Planning need not."""

import json
from collections.abc import Sequence

from pydantic import BaseModel

from magus.agents.replies import evenly, quoted
from magus.agents.structured import BadReplyError, ask_for
from magus.agents.symphony import prompts
from magus.agents.symphony.context import Moment, QuestionContext, Span
from magus.agents.symphony.observation import Observation, named
from magus.pipeline.transcript import PAGE_BYTES, PASSAGE_BYTES, passages
from magus_runtime.concurrency import in_thread, together
from magus_runtime.index.keywords import search_terms
from magus_runtime.llm.client import PromptTooLongError, RemoteError
from magus_runtime.media.clips import Cue, clock

_LINE_BYTES, _PAUSE_S = 160, 1
_CALL_LINES = 400  # about an hour of speech; a model with less room gets halves
_MAX_QUOTED, _REPLY_TOKENS = 12, 512


class Reading(BaseModel):
    lines: list[int]
    answer: str
    entities: str
    sentiment: str
    topic: str


async def listen(context: QuestionContext, query: str, spans: Sequence[Span]) -> Observation:
    """A small model is not asked: Planning gets the passages that have the query's words."""
    if context.leads("caption"):
        lines = await in_thread(_lines, context, query, spans)
        parts = [lines[start : start + _CALL_LINES] for start in range(0, len(lines), _CALL_LINES)]
        found = await together(_read(context, query, part, len(parts) == 1) for part in parts)
    else:
        lines = (await in_thread(_matching, query, spans))[:_MAX_QUOTED]
        found = [Observation(_quoted_lines(context, lines), lines)] * bool(lines)
    return _joined(found) if found else Observation("No such words are said there.")


def transcript_of(context: QuestionContext, spans: Sequence[Span]) -> tuple[str, list[Moment]]:
    """Word for word, as `magus transcript` prints it, and the ranges in which it is said."""
    lines, moments = list[str](), []
    for span in spans:
        if cues := _cues(span):
            lines += [str(heading).strip() for heading in context.heading(span.recording)]
            lines += [f"{clock(cue.start_s)}  {' '.join(cue.text.split())}" for cue in cues]
            end_s = max(cue.end_s for cue in cues)
            moments.append(Moment(span.recording, cues[0].start_s, end_s, [], "the transcript"))
    return "\n".join(lines), moments


def _cues(span: Span) -> list[Cue]:
    transcript = span.recording.transcript
    return transcript.during(span.start_s - 1e-3, span.end_s + 1e-3) if transcript else []


def _moment(span: Span, cue: Cue) -> Moment:
    return Moment(span.recording, cue.start_s, cue.end_s, [], f"says {quoted(cue.text)}")


def _lines(context: QuestionContext, query: str, spans: Sequence[Span]) -> list[Moment]:
    """Past `transcript_pages`, half of the room is for the query's words and half for the rest."""
    lines = [_moment(s, cue) for s in spans for cue in passages(_cues(s), _LINE_BYTES, _PAUSE_S)]
    room_bytes = context.settings.transcript_pages * PAGE_BYTES
    if (num_calls := max(1, context.calls_to_spare("caption"))) < len(lines) / _CALL_LINES:
        context.trace.warn("only a part of the transcript was read; raise search.max_remote_calls")
        lines = list(evenly(lines, int(num_calls) * _CALL_LINES))
    if (size_bytes := sum(len(line.why.encode()) for line in lines)) <= room_bytes:
        return lines
    context.trace.warn(
        f"only {room_bytes / size_bytes:.0%} of the transcript was read; "
        "for more, raise long_video.transcript_pages"
    )
    matching = _matching(query, spans)[: room_bytes // PASSAGE_BYTES // 2]
    share = (room_bytes - len(matching) * PASSAGE_BYTES) / size_bytes
    return sorted([*matching, *evenly(lines, int(share * len(lines)))], key=context.place_of)


def _matching(query: str, spans: Sequence[Span]) -> list[Moment]:
    found = []
    for span in spans:
        if transcript := span.recording.transcript:
            short, _, keywords = transcript.prepared()
            moments = (_moment(span, short[n]) for n, _ in keywords.matches(search_terms(query)))
            found += [moment for moment in moments if moment.shared_s(span) >= 0]
    return found


async def _read(
    context: QuestionContext, query: str, lines: Sequence[Moment], is_whole: bool
) -> Observation:
    numbered = (f"{n}. {named(context, line)} {line.why}\n" for n, line in enumerate(lines, 1))
    part = "the transcript" if is_whole else "a part of the transcript"
    asked = prompts.CAPTION.format(part=part, query=quoted(query), max_lines=_MAX_QUOTED)
    model, prompt = context.model.client("caption"), context.prompt(["".join(numbered)], asked)
    covered = f"From {clock(lines[0].start_s)} to {clock(lines[-1].end_s)}"
    try:
        reading = (await ask_for(model, prompt, Reading, _REPLY_TOKENS)).value
    except PromptTooLongError:
        if len(lines) == 1:
            raise
        halves = lines[: len(lines) // 2], lines[len(lines) // 2 :]
        return _joined(await together(_read(context, query, half, False) for half in halves))
    except (RemoteError, BadReplyError) as error:
        context.note_failure(error)
        return Observation(f"{covered}, the transcript was not read, because the call failed.")
    cited = [lines[n - 1] for n in dict.fromkeys(reading.lines) if 0 < n <= len(lines)]
    found = json.dumps(reading.model_dump(exclude={"lines"}), ensure_ascii=False)
    quotes = _quoted_lines(context, cited[:_MAX_QUOTED])
    return Observation(f"{covered}: {found}\n{quotes}".strip(), cited)


def _quoted_lines(context: QuestionContext, lines: Sequence[Moment]) -> str:
    return "\n".join(f"{named(context, m)} {m.why}" for m in sorted(lines, key=context.place_of))


def _joined(parts: Sequence[Observation]) -> Observation:
    text = "\n".join(part.text for part in parts)
    return Observation(text, [moment for part in parts for moment in part.moments])
