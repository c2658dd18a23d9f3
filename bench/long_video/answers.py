"""Whether `find` gets the right range, and `ask` the right answer with evidence that shows it."""

import asyncio
import random
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import pairwise
from typing import Any, NamedTuple, cast

from bench.library_scale import find_seen
from bench.long_video.videos import Event, Spliced, iou
from magus.agents.symphony.guided.context import choose
from magus.pipeline.request import AskRequest
from magus.result import Result
from magus.service import Service
from magus_runtime.media import Perceivable, open_media

_ORDER_QUESTIONS = ("Which came first?", "Which of these appears later in the video?")


class Asked(NamedTuple):
    form: str
    text: str
    choices: list[str] | None
    answer: str | None
    events: list[Event]  # that the evidence must overlap


def finding(service: Service, videos: Sequence[Spliced]) -> dict[str, Any]:
    def ious(video: Spliced) -> Iterator[float]:
        for event in video.events:
            (best,) = find_seen(service, event["query"], video.path, top=1)
            yield round(iou(best, event), 2)

    by_video = {video.path.stem: list(ious(video)) for video in videos}
    return {"ious": by_video, "right": {k: sum(x >= 0.5 for x in v) for k, v in by_video.items()}}


def questions(video: Spliced, labels: Sequence[dict[str, Any]]) -> Iterator[Asked]:
    """The labelled ones on the video's events, and one on the order of each pair of events."""
    shuffler, events = random.Random(video.path.stem), {e["file"]: e for e in video.events}
    for row in labels:
        if row["file"] is None:
            yield Asked("absent", row["question"], None, None, [])
        elif event := events.get(row["file"]):
            choices = shuffler.sample([row["answer"], *row["wrong"]], 1 + len(row["wrong"]))
            yield Asked(row["form"], row["question"], choices, row["answer"], [event])
    shuffled = shuffler.sample(video.events, len(video.events))
    for number, pair in enumerate(list(pairwise(shuffled))[::2]):
        answer = sorted(pair, key=lambda event: event["start_s"])[number % 2]["query"]
        choices = [event["query"] for event in pair]
        yield Asked("order", _ORDER_QUESTIONS[number % 2], choices, answer, list(pair))


def answering(
    service: Service, videos: Sequence[Spliced], labels: Sequence[dict[str, Any]]
) -> dict[str, Any]:
    tallies: dict[str, Counter[str]] = {}
    times_s: dict[str, list[float]] = {}
    misses = []
    for video in videos:
        for asked in questions(video, labels):
            result = ask(service, video, asked)
            is_absent = result.trace.stops == ["absent"]
            is_right = is_absent if asked.form == "absent" else result.text == asked.answer
            is_shown = is_right and has_evidence(result, asked.events)
            tallies.setdefault(asked.form, Counter()).update(
                asked=1, right=is_right, right_with_evidence=is_shown, called_absent=is_absent
            )
            times_s.setdefault(asked.form, []).append(result.usage.seconds)
            if not is_shown:
                misses.append([video.path.stem, asked.text, result.text, *result.trace.stops])
    medians_s = {form: statistics.median(times) for form, times in times_s.items()}
    return {"by_form": tallies, "median_s": medians_s, "misses": misses}


def evenly_spaced(
    service: Service, videos: Sequence[Spliced], labels: Sequence[dict[str, Any]], num_frames: int
) -> int:
    """How many the same model gets right from that many frames, choosing in the same way."""
    model = service.profile.model.replaced({"video_frames": num_frames})
    num_right = 0
    with closing(Service(service.profile.model_copy(update={"model": model}))) as peer:
        for video in videos:
            parts = (
                peer.models().perception.perceive(cast(Perceivable, open_media(video.path))).parts
            )
            for _, text, choices, answer, _ in questions(video, labels):
                if choices:
                    picked, _ = asyncio.run(choose(peer.model().session(), parts, text, choices))
                    num_right += picked == answer
    return num_right


def speech(service: Service, video: Spliced, labels: Sequence[dict[str, Any]]) -> dict[str, Any]:
    events, rows = {event["file"]: event for event in video.events}, []
    for row in labels:
        asked = Asked("speech", row["question"], row.get("choices"), None, [events[row["file"]]])
        result = ask(service, video, asked)
        is_right = row["answer"] in result.text.lower()
        rows.append([asked.text, result.text, is_right and has_evidence(result, asked.events)])
    return {"asked": len(rows), "right_with_evidence": sum(row[2] for row in rows), "rows": rows}


def ask(service: Service, video: Spliced, asked: Asked) -> Result:
    request = AskRequest(asked.text, service.profile.search, [video.path], asked.choices)
    return asyncio.run(service.ask(request))


def has_evidence(result: Result, events: Sequence[Event]) -> bool:
    """Among its first ranges, one for each event."""
    first = result.evidence[: len(events)]
    return all(any(iou(found, event) > 0 for found in first) for event in events)
