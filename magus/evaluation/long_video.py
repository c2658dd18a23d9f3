"""The Symphony paper's benchmarks: LVBench, LongVideoBench, Video-MME and MLVU."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from magus.evaluation.arms import SYMPHONY
from magus.evaluation.benchmark import Benchmark, Replies, as_json, groups_of, option_at, texts_of
from magus.evaluation.item import Item
from magus.evaluation.scores import Draws, Sheet
from magus.evaluation.source import Record, Source, read_table

_OPTION_LINE = re.compile(r"\n\s*\([A-F]\)")
_NO_SUBTITLES = "its subtitles are missing, so it was asked without them"
_MLVU_FOLDERS = {
    "plotQA": "1_plotQA",
    "findNeedle": "2_needle",
    "ego": "3_ego",
    "count": "4_count",
    "order": "5_order",
    "anomaly_reco": "6_anomaly_reco",
    "topic_reasoning": "7_topic_reasoning",
}


class _LongVideo(Benchmark):
    arms = SYMPHONY
    tasks = ("long-video",)

    def scorer_files(self, replies: Replies) -> dict[str, str]:
        return {"predictions.json": as_json({item.id: item.letter(r) for item, r in replies})}


class LVBench(_LongVideo):
    patterns = ("video_info.meta.jsonl",)
    keys = ("key", "qa|uid")

    def items(self, record: Record, index: int, source: Source) -> Iterator[Item]:
        video = source.video(record["key"], f"../videos/{record['key']}")
        for asked in record.get("qa", [record]):
            text, *options = map(str.strip, _OPTION_LINE.split(asked["question"]))
            answer = option_at(options, asked["answer"])
            types = texts_of(asked["question_type"])
            yield Item(str(asked["uid"]), text, [video], options, answer, types)


class LongVideoBench(_LongVideo):
    patterns = ("lvb_val.json", "validation-*.parquet", "lvb_test*.json")
    keys = ("video_path", "subtitle_path", "candidates|option0")

    def items(self, record: Record, index: int, source: Source) -> Iterator[Item]:
        given = record.get("candidates") or [record.get(f"option{i}", "N/A") for i in range(5)]
        options = ["" if text == "N/A" else text for text in texts_of(given)]
        right = record.get("correct_choice")
        media, warnings = [source.media(record["video_path"])], []
        if not (subtitles := source.media(record["subtitle_path"])).exists():
            warnings.append(_NO_SUBTITLES)
        elif text := _as_subrip(read_table(subtitles), record):
            media.append(source.stage(text.encode(errors="replace"), ".srt"))
        yield Item(
            str(record["id"]),
            record["question"],
            media,
            options,
            None if right is None or right < 0 else options[right],
            groups_of(record, ["duration_group", "question_category"]),
            warnings=warnings,
        )


class VideoMME(_LongVideo):
    patterns = ("test-*.parquet",)
    keys = ("videoID", "question_id", "options")

    def items(self, record: Record, index: int, source: Source) -> Iterator[Item]:
        options = [re.sub(r"^[A-D]\.\s*", "", text) for text in texts_of(record["options"])]
        yield Item(
            str(record["question_id"]),
            record["question"],
            [source.video(record["videoID"], f"../data/{record['videoID']}")],
            options,
            option_at(options, record["answer"]),
            groups_of(record, ["duration", "domain", "task_type"]),
            record,
        )

    def scorer_files(self, replies: Replies) -> dict[str, str]:
        videos: dict[str, Record] = {}
        for item, reply in replies:
            record = item.record
            about = {key: record.get(key) for key in ("duration", "domain", "sub_category")}
            about |= {"video_id": record.get("video_id", record["videoID"]), "questions": []}
            asked = ("question_id", "task_type", "question", "options", "answer")
            videos.setdefault(record["videoID"], about)["questions"].append(
                {key: record.get(key) for key in asked} | {"response": item.letter(reply)}
            )
        return {"predictions.json": as_json(list(videos.values()))}


class SubtitledVideoMME(VideoMME):
    def items(self, record: Record, index: int, source: Source) -> Iterator[Item]:
        (item,), name = super().items(record, index, source), f"{record['videoID']}.srt"
        if (subtitles := source.media(name, f"../subtitle/{name}")).exists():
            yield replace(item, media=[*item.media, subtitles])
        else:
            yield replace(item, warnings=[_NO_SUBTITLES])


class MLVU(_LongVideo):
    patterns = ("[1-7]_*.json",)  # 8 and 9 are free text, which takes a model to judge
    keys = ("video|video_name", "candidates", "question_type|task_type")
    is_split = True

    def items(self, record: Record, index: int, source: Source) -> Iterator[Item]:
        options, text = texts_of(record["candidates"]), record["question"]
        answer: str | None
        if "video_name" in record:  # the hub's table
            name, task = record["video_name"], record["task_type"]
            text, answer = _OPTION_LINE.split(text)[0], option_at(options, record["answer"])
        else:
            name, task = record["video"], record["question_type"]
            answer = str(record["answer"]).strip() if "answer" in record else None
        filed = f"{_MLVU_FOLDERS.get(task, task)}/{name}"
        video = source.media(filed, f"../video/{filed}", name)
        id_ = str(record.get("question_id", f"{task}/{index}"))
        yield Item(id_, text, [video], options, answer, [task])

    def scores(self, sheet: Sheet) -> dict[str, Draws]:
        tasks = sheet.by_group(sheet.right)
        return {"M-Avg": np.mean(list(tasks.values()), axis=0)} | tasks

    def scorer_files(self, replies: Replies) -> dict[str, str]:
        records = [
            {"question_id": item.id, "question_type": item.groups[0], "option": item.letter(reply)}
            for item, reply in replies
        ]
        return {"predictions.json": as_json(records)}


def _as_subrip(cues: list[Record], record: Record) -> str:
    """LongVideoBench's subtitles are those of the whole of a video, of which it has a part."""
    origin_s, duration_s = record["starting_timestamp_for_subtitles"], record["duration"]
    blocks: list[str] = []
    for cue in cues:
        if "timestamp" in cue:
            (start, end), text = cue["timestamp"], cue["text"]
        else:
            start, end, text = _seconds(cue["start"]), _seconds(cue["end"]), cue["line"]
        end = end if isinstance(end, int | float) else math.inf
        start_s, end_s = max(0, start - origin_s), min(duration_s, end - origin_s)
        if start_s <= end_s and (line := " ".join(text.split())):
            blocks.append(f"{len(blocks) + 1}\n{_stamp(start_s)} --> {_stamp(end_s)}\n{line}\n")
    return "\n".join(blocks)


def _seconds(clock: str) -> float:
    return sum(float(part) * 60**power for power, part in enumerate(reversed(clock.split(":"))))


def _stamp(time_s: float) -> str:
    ms = round(time_s * 1000)
    return f"{ms // 3_600_000:02}:{ms // 60_000 % 60:02}:{ms // 1000 % 60:02},{ms % 1000:03}"
