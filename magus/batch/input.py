"""A batch's questions: JSON Lines, one object a row."""

import json
import os
import re
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from magus.validation import read_text, validate
from magus_engines.errors import InputError

RowId = str | int

# Our keys, and what other tools call them.
_ALIASES = {
    "media": r"(media|image|img|photo|picture|video|audio|file)s?(_?(path|file|name|url)s?)?",
    "choices": r"(choice|option|candidate)s?",
}


class Fields(BaseModel):
    # Other keys are ignored. People write counts as choices without quotes.
    model_config = ConfigDict(coerce_numbers_to_str=True)

    question: str
    media: list[str]
    choices: list[str]


@dataclass(frozen=True)
class Row:
    id: RowId
    data: dict[str, Any]
    folder: Path

    def parse(self) -> tuple[Fields, list[Path]]:
        # Tables export an empty cell as "" or NaN.
        media, choices = self.data.get("media") or [], self.data.get("choices") or []
        if isinstance(choices, list):
            choices = [json.dumps(c) if isinstance(c, bool) else c for c in choices]
        given = {"media": [media] if isinstance(media, str) else media, "choices": choices}
        fields = validate(Fields, self.data | given)
        return fields, [self.folder / os.path.expanduser(name) for name in fields.media]

    @property
    def warnings(self) -> list[str]:
        """Other keys are ignored, but not in silence if they stand in for one of ours."""
        return [
            f'the key "{key}" is ignored; name it "{ours}"'
            for ours, alias in _ALIASES.items()
            for key, value in self.data.items()
            if value and not self.data.get(ours) and re.fullmatch(alias, key, re.IGNORECASE)
        ]


def read_rows(path: Path) -> tuple[list[Row], list[str]]:
    """The rows that have an id, and an error for each line that has none."""
    rows, errors = [], []
    line_of_id: dict[RowId, int] = {}
    text = read_text(path, "the questions file")
    if text.lstrip().startswith("["):
        raise InputError(f"{path} holds a JSON array; write one object on each line instead")
    # Not splitlines(), which also cuts at characters that JSON allows inside a string.
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            # Decimal keeps a choice of 1.50 as it was typed.
            data = json.loads(line, parse_float=Decimal, parse_constant=lambda _: None)
        except (ValueError, RecursionError) as error:
            cause = str(error).replace("line 1 ", "")
            errors.append(f"line {number} is not JSON ({cause}); write one object on each line")
            continue
        id_ = data.get("id") if isinstance(data, dict) else None
        if isinstance(id_, Decimal) and abs(id_) < 2**63 and id_ == int(id_):
            id_ = int(id_)
        if not isinstance(id_, RowId) or isinstance(id_, bool):
            errors.append(f'line {number} has no usable "id"; give it a string or a whole number')
        elif id_ in line_of_id:
            raise InputError(
                f"{path} has the id {id_!r} on lines {line_of_id[id_]} and {number}; "
                "give each row its own"
            )
        else:
            line_of_id[id_] = number
            rows.append(Row(id_, data, path.parent))
    if not rows:
        raise InputError(f"{path} has no usable row: {errors[0] if errors else 'it is empty'}")
    return rows, errors
