"""Choices that are typed into a question, as in "What is it? A) a dog B) a bear"."""

import re

from magus.pipeline.question import LETTERS

_MAX_CHARS, _MAX_CHOICE_CHARS = 20_000, 300
_MARK = re.compile(r"(?<![^\s,;?])(?P<open>[(\[]?)(?P<letter>[A-Za-z])(?P<close>[)\]]|[.:](?=\s))")
_HEADING = re.compile(r"\b(?:choices|options|answers):$", re.IGNORECASE)
_ASKS_TO_PICK = re.compile(r"\b(?:which|choose|pick|select)\b|__", re.IGNORECASE)
# The list is then what the question is about, and not its answers.
_OF_THE_LIST = re.compile(r"(?i:\b(?:these|following|wrong with|mean)\b)|\b[B-F]\b(?![.'])")
_WANTS_WORDS = re.compile(
    r"\b(?:explain|justify|compare|rank|sort|translate|differences?|all that|and why|step by step"
    r"|reasoning|describe|summari[sz]e|(?:can|could|will|would) you)\b",
    re.IGNORECASE,
)
_END_OF_LIST = re.compile(
    r"\n|(?<=[.?!] )[A-Z]|(?<= )(?:Answer|Reply|Respond|Choose|Pick|Select)\b"
)


def split_choices(text: str) -> tuple[str, list[str] | None]:
    """The question and its choices. In doubt there are none, since an open answer can name one.

    Where the text asks for a letter, the letters are the choices and the list stays in it.
    """
    marks = _lettering(text) if len(text) <= _MAX_CHARS else []
    if len(marks) < 2:
        return text, None
    end = _END_OF_LIST.search(text, marks[-1].end() + 2)
    stops = [*(mark.start() for mark in marks[1:]), end.start() if end else len(text)]
    choices = [
        text[mark.end() : stop].strip().removesuffix(" or").rstrip(" ,;.")
        for mark, stop in zip(marks, stops, strict=True)
    ]
    choices[-1] = choices[-1].removesuffix("?")
    stem = _HEADING.sub("", text[: marks[0].start()].strip()).strip()
    closing = text[stops[-1] :].strip()

    is_list = all(0 < len(c) <= _MAX_CHOICE_CHARS and not re.search(r"[?\n]", c) for c in choices)
    is_question = _ASKS_TO_PICK.search(stem) or (
        stem.endswith(("?", "\uff1f")) and not _OF_THE_LIST.search(stem)
    )
    wants_words = _WANTS_WORDS.search(f"{stem} {closing}") or "?" in closing or len(closing) > 200
    if not (is_list and is_question) or wants_words or len(set(choices)) < len(choices):
        return text, None
    if "letter" in closing.lower():
        return text[: stops[-1]].strip(), [mark["letter"] for mark in marks]
    return stem, choices


def _lettering(text: str) -> list[re.Match[str]]:
    """From an A on, the marks that go on with the alphabet in its style."""
    run: list[re.Match[str]] = []
    for mark in _MARK.finditer(text):
        style = mark["open"], mark["close"], mark["letter"].isupper()
        starts_line = text[max(0, mark.start() - 8) : mark.start()].rstrip(" \t").endswith("\n")
        if mark["close"] == ":" and not (starts_line and mark["letter"].isupper()):
            continue  # as in code
        if mark["letter"] in "Aa" and len(run) < 2:
            run, wanted = [mark], style
        elif run and style == wanted and LETTERS.find(mark["letter"].upper()) == len(run):
            run.append(mark)
    return run
