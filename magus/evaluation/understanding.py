"""The MAGUS paper's benchmarks of understanding: MME, MMAU and VideoEspresso."""

import re
from collections.abc import Iterator
from pathlib import Path

from magus.evaluation.benchmark import Benchmark, Replies, as_json, groups_of, option_at, texts_of
from magus.evaluation.item import Item
from magus.evaluation.scores import Draws, Sheet
from magus.evaluation.source import Record, Source
from magus.validation import read_text

_PERCEPTION = (
    *("existence", "count", "position", "color", "posters"),
    *("celebrity", "scene", "landmark", "artwork", "OCR"),
)
_COGNITION = (
    *("commonsense_reasoning", "numerical_calculation", "text_translation", "code_reasoning"),
)


class MME(Benchmark):
    patterns = ("test-*.parquet",)
    keys = ("question_id", "image", "question", "answer", "category")
    is_split = True

    def tables(self, source: Source) -> dict[Path, list[Record]]:
        """The raw release, as the hub's rows. It has a text file for each image."""
        tables = {}
        for path in sorted(source.files) if source.data.is_dir() else []:
            folder = path.parents[path.parent.name == "questions_answers_YN"]
            if path.suffix == ".txt" and folder.name in _PERCEPTION + _COGNITION:
                places = (folder, folder / "images")
                images = [p / f"{path.stem}.{s}" for s in ("jpg", "png", "jpeg") for p in places]
                image = next(filter(Path.exists, images), images[0])
                shared = {"question_id": f"{folder.name}/{image.name}", "category": folder.name}
                lines = filter(None, map(str.strip, read_text(path, "the file").split("\n")))
                tables[path] = [
                    dict(zip(("question", "answer"), line.rsplit("\t", 1), strict=False))
                    | shared
                    | {"image": str(image)}
                    for line in lines
                ]
        return tables or super().tables(source)

    def items(self, record: Record, index: int, source: Source) -> Iterator[Item]:
        image, name, text = record["image"], record["question_id"], record["question"].strip()
        answer, category = record["answer"].strip().lower(), record["category"]
        if answer not in ("yes", "no") or category not in _PERCEPTION + _COGNITION:
            raise ValueError(f"MME has no answer {answer!r} in a category {category!r}")
        path = source.media(image) if isinstance(image, str) else source.stage(image["bytes"], "")
        about = {"question_id": name, "category": category}
        yield Item(f"{name}#{index}", text, [path], ["yes", "no"], answer, [category], about)

    def first(self, items: list[Item], limit: int) -> list[Item]:
        """In whole pairs."""
        images = {item.record["question_id"] for item in items[:limit]}
        return [item for item in items if item.record["question_id"] in images]

    def scores(self, sheet: Sheet) -> dict[str, Draws]:
        images = [item.record["question_id"] for item in sheet.items]
        missed = {image for image, right in zip(images, sheet.right, strict=True) if not right}
        # A point for a right answer, and another if both on its image are: acc and acc+.
        points = [r + (image not in missed) for image, r in zip(images, sheet.right, strict=True)]
        categories = sheet.by_group(points)
        parts = {"total": _PERCEPTION + _COGNITION, "perception": _PERCEPTION}
        return {
            name: sum(found[1:], found[0])
            for name, members in (parts | {"cognition": _COGNITION}).items()
            if (found := [categories[member] for member in members if member in categories])
        } | categories

    def scorer_files(self, replies: Replies) -> dict[str, str]:
        files: dict[str, str] = {}
        for item, reply in sorted(replies, key=lambda pair: pair[0].record["question_id"]):
            image, name = Path(item.record["question_id"]).name, f"{item.record['category']}.txt"
            cells = [image, " ".join(item.text.split()), str(item.answer).capitalize(), reply]
            files[name] = files.get(name, "") + "\t".join(cells) + "\n"
        return files


class MMAU(Benchmark):
    patterns = ("mmau*test*mini*.json", "mmau*.json")
    keys = ("audio_id", "question", "choices")

    def items(self, record: Record, index: int, source: Source) -> Iterator[Item]:
        yield Item(
            str(record["id"]),
            record["question"],
            [source.media(record["audio_id"], Path(record["audio_id"]).name)],
            texts_of(record["choices"]),
            str(record.get("answer") or "").strip() or None,
            groups_of(record, ["task", "difficulty", "sub-category"]),
            record,
        )

    def is_right(self, item: Item, reply: str) -> bool:
        """By sets of words, so two options that differ only in order are both right."""
        said, wanted, offered = (
            set(re.findall(r"\w+", text.lower()))
            for text in (reply, item.answer or "", " ".join(item.options))
        )
        return bool(said) and wanted <= said and not said & (offered - wanted)

    def scorer_files(self, replies: Replies) -> dict[str, str]:
        records = [item.record | {"model_output": reply} for item, reply in replies]
        return {"predictions.json": as_json(records)}


class VideoEspresso(Benchmark):
    patterns = ("bench_hard.json", "bench_final.json")
    keys = ("video_path", "question", "options")

    def items(self, record: Record, index: int, source: Source) -> Iterator[Item]:
        options = [re.sub(r"^\([A-Z]\):?\s*", "", text) for text in texts_of(record["options"])]
        letter = re.search("[A-D]", record.get("correct_answer") or "")
        answer = option_at(options, letter[0]) if letter else None
        video = source.media(record["video_path"])
        groups = groups_of(record, ["task"])
        yield Item(index, record["question"], [video], options, answer, groups, record)

    def scorer_files(self, replies: Replies) -> dict[str, str]:
        records = [item.record | {"model_output": item.letter(reply)} for item, reply in replies]
        return {"predictions.json": as_json(records)}
