"""Choices that are typed into a question, as in "What is it? A) a dog B) a bear"."""

import re

from magus.question import LETTERS

_MAX_CHARS, _MAX_CHOICE_CHARS = 20_000, 300
_MARK = re.compile(r"(?<![^\s,;?])(?P<open>[(\[]?)(?P<letter>[A-Za-z])(?P<close>[)\]]|[.:](?=\s))")
_HEADING = re.compile(r"\s*\b(?:choices|options|answers)\s*:\s*$", re.IGNORECASE)
_QUESTION = re.compile(r"[?\uff1f]|\b(?:which|what|who|choose|pick|select)\b|__", re.IGNORECASE)
_WANTS_WORDS = re.compile(
    r"\b(?:explain|justify|compare|rank|sort|order|translate|differences?|each|all that|both"
    r"|and why|step by step|reasoning|describe|summari[sz]e|(?:can|could|will|would) you)\b",
    re.IGNORECASE,
)
_CLOSING = re.compile(
    r"\s(?:please )?(?:only |just )?(?:answer|reply|respond|choose|pick|select)\b(?:[^\n]{0,80}"
    r"\b(?:letter|option|choice|one|answer)\b[^\n]{0,60}|:)\s*$",
    re.IGNORECASE,
)
_JOINT = re.compile(r"(?:[\s,;]+or|[\s,;])+$")


def split_choices(text: str) -> tuple[str, list[str] | None]:
    """The question and its choices. In doubt there are none, since an open answer can name one.

    Where the text asks for a letter, the letters are the choices and the list stays in it.
    """
    marks = _lettering(text) if len(text) <= _MAX_CHARS else []
    if len(marks) < 2:
        return text, None
    closing = _CLOSING.search(text, marks[-1].end())
    ends = [*(mark.start() for mark in marks[1:]), closing.start() if closing else len(text)]
    choices = [
        _JOINT.sub("", text[m.end() : end]).strip() for m, end in zip(marks, ends, strict=True)
    ]
    stem = _HEADING.sub("", text[: marks[0].start()]).strip()
    is_list = all(0 < len(c) <= _MAX_CHOICE_CHARS and not re.search(r"[?\n]", c) for c in choices)
    wants_words = any(_WANTS_WORDS.search(part) for part in (stem, text[ends[-1] :], choices[-1]))
    if not (is_list and _QUESTION.search(stem)) or wants_words or len(set(choices)) < len(choices):
        return text, None
    if closing and "letter" in closing[0].lower():
        return text[: closing.start()].strip(), [mark["letter"] for mark in marks]
    return stem, choices


def _lettering(text: str) -> list[re.Match[str]]:
    """From an A on, the marks that go on with the alphabet in its style."""
    run: list[re.Match[str]] = []
    for mark in _MARK.finditer(text):
        style = mark["open"], mark["close"], mark["letter"].isupper()
        if mark["letter"] in "Aa" and len(run) < 2:
            run, wanted = [mark], style
        elif run and style == wanted and LETTERS.find(mark["letter"].upper()) == len(run):
            run.append(mark)
    return run
