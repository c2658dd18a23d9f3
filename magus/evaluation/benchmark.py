"""What all benchmarks have in common. Each is a reader of one record, and a scoring rule."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import ClassVar

from magus.batch.output import OutputRow
from magus.evaluation.arms import MAGUS, Arm
from magus.evaluation.item import Item
from magus.evaluation.scores import Draws, Sheet
from magus.evaluation.source import Record, Source
from magus.pipeline.question import LETTERS, checked_text
from magus_engines.errors import InputError, first_line

Replies = Sequence[tuple[Item, str]]  # an item that got none has ""


class Benchmark:
    patterns: ClassVar[Sequence[str]]  # the official names of its file, the preferred first
    keys: ClassVar[Sequence[str]]  # that tell its records from others
    is_split: ClassVar[bool] = False  # over several files
    arms: ClassVar[Mapping[str, Arm]] = MAGUS
    tasks: ClassVar[Sequence[str]] = ("answer",)  # that --task may name; the first is the default

    def read(self, source: Source) -> list[Item]:
        tables = self.tables(source)
        if len(tables) > 1 and not self.is_split:
            names = ", ".join(path.name for path in tables)
            raise InputError(f"{source.data} has several files that fit ({names}); give --data one")
        items: list[Item] = []
        for path, records in tables.items():
            for index, record in enumerate(records):
                try:
                    for item in self.items(record, index, source):
                        checked_text(item.text, "its question or prompt")
                        items.append(item)
                except (LookupError, TypeError, ValueError, AttributeError) as error:
                    cause = f"it has no {error}" if type(error) is KeyError else first_line(error)
                    raise InputError(f"cannot use record {index + 1} of {path}: {cause}") from None
        return items

    def tables(self, source: Source) -> dict[Path, list[Record]]:
        return source.tables(self.patterns, self.keys)

    def items(self, record: Record, index: int, source: Source) -> Iterator[Item]:
        raise NotImplementedError

    def first(self, items: list[Item], limit: int) -> list[Item]:
        return items[:limit]

    def reply(self, row: OutputRow) -> str:
        return row["text"].strip()

    def is_right(self, item: Item, reply: str) -> bool:
        return reply == item.answer

    def scores(self, sheet: Sheet) -> dict[str, Draws]:
        """The headline first."""
        return {"accuracy": sheet.percent(sheet.right)} | sheet.by_group(sheet.right)

    def scorer_files(self, replies: Replies) -> dict[str, str]:
        """The text of each file that the official scorer takes, by its name."""
        return {}


def as_json(value: object) -> str:
    return json.dumps(value, indent=1, default=str) + "\n"


def texts_of(listed: object) -> list[str]:
    if not isinstance(listed, list):
        raise TypeError(f"{listed!r:.60} should be a list")
    return [str(text).strip() for text in listed]


def option_at(options: Sequence[str], letter: str) -> str:
    """A letter that names none gives "", which no reply equals."""
    return dict(zip(LETTERS, options, strict=False)).get(letter.strip(), "")


def groups_of(record: Record, keys: Iterable[str]) -> list[str]:
    return [f"{key}: {record[key]}" for key in keys if record.get(key) is not None]
