"""What form of answer a question wants: open, yes or no, or one of given choices."""

import re
import string
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from magus_engines.errors import InputError

LETTERS = string.ascii_uppercase
_YES_NO = ("yes", "no")
_MAX_ORDERS = 4
_CROSS_REFERENCE = re.compile(r"(?i:\bthe (above|below)\b)|\b[A-Z]\)?,? (and|or|nor|&) \(?[A-Z]\b")
_OWN_LETTER = re.compile(r"\s*[(\[]?[A-Za-z](\s*$|[.:)\]]| - )")


@dataclass(frozen=True)
class Question:
    text: str  # with its lettered options, if it has any
    # What the model may say -> the answer that this means. Empty for an open question.
    options: dict[str, str] = field(default_factory=dict)
    answer_format: str = ""  # the prompt's last line
    reply_start: str = ""
    stem: str | None = None  # of a lettered question, the text before its options

    @classmethod
    def parse(
        cls, text: str, choices: Sequence[str] | None = None, infers_yes_no: bool = True
    ) -> Self:
        """Without `infers_yes_no`, a bare yes or no is given only where one is asked for."""
        text = checked_text(text, "the question").strip()
        if isinstance(choices, str) or not isinstance(choices, Sequence | None):
            raise InputError("choices must be a list of strings; put them in one")
        if not choices:
            if not (asks_yes_or_no(text) if infers_yes_no else _demands_yes_or_no(text)):
                return cls(text)
            choices = _YES_NO
        if not 2 <= len(choices) <= len(LETTERS):
            raise InputError(f"give 2 to {len(LETTERS)} choices, or none")
        shown = [checked_text(choice, "a choice").strip() for choice in choices]
        if len(set(shown)) < len(shown):
            raise InputError(
                f"the choice {max(shown, key=shown.count)!r} is repeated; give it once"
            )

        words = [choice.lower() for choice in shown]
        if sorted(words) == sorted(_YES_NO):
            return cls(text, dict(zip(words, choices, strict=True)), "Answer yes or no.")
        return cls.lettered(text, shown, meanings=choices)

    @classmethod
    def lettered(cls, text: str, shown: Sequence[str], meanings: Sequence[str]) -> Self:
        # One line each, so that no choice can pose as two.
        lines = [f"{LETTERS[i]}. {' '.join(choice.split())}" for i, choice in enumerate(shown)]
        return cls(
            "\n".join([text, "Choices:", *lines]),
            dict(zip(LETTERS, meanings, strict=False)),
            "Answer with the letter.",
            reply_start=" Answer:",
            stem=text,
        )

    def orders(self) -> list[Self]:
        """This, and the same with its choices rotated, unless their places mean something."""
        choices = list(self.options.values())
        # In "A. B", a model cannot tell which of the two letters it is to answer with.
        is_lettered = all(map(_OWN_LETTER.match, choices))
        if self.stem is None or is_lettered or any(map(_CROSS_REFERENCE.search, choices)):
            return [self]
        count = min(len(choices), _MAX_ORDERS)
        shifts = (i * len(choices) // count for i in range(count))
        rotations = (choices[shift:] + choices[:shift] for shift in shifts)
        return [self.lettered(self.stem, rotated, rotated) for rotated in rotations]


def checked_text(text: object, what: str) -> str:
    if not isinstance(text, str) or not text.strip():
        raise InputError(f"{what} is empty or not text; put it in words")
    if re.search("[\ud800-\udfff]", text):  # what undecodable bytes turn into
        raise InputError(f"{what} is not valid Unicode; pass it as UTF-8")
    return text


_QUOTATION = re.compile(r'"[^"]*"|“[^“”]*”')
_SENTENCE_END = re.compile(r"(?<=[.?!]) ")
_YES_OR_NO = r"""["'“]?(yes|y)["'”]?( or |/)["'“]?(no|n)\b"""
_STARTS_WITH_THE_FORM = re.compile(rf"{_YES_OR_NO}[:,?]")
_ENDS_WITH_THE_FORM = re.compile(
    r"([.?!\n]\s*|\()(please )?(just |only )?((answer|reply|respond|say)\b[\w ,:]{0,30})?"
    rf"{_YES_OR_NO}( only)?\W*$"
)
_OPENS_CLOSED = re.compile(
    r"(am|is|are|was|were|does|did|has|can|could|will|would|should|do|have)(n?['\u2019]t)? "
)
_OPENS_AN_ORDER = re.compile(r"(do|have)\b")
# Another question, alternatives, an order, or a request put politely ("Can you describe it?").
_WANTS_MORE = re.compile(
    r"\b(what|which|who|whose|where|when|why|how|if so|or|vs|versus|you know|possible to"
    r"|describe|explain|tell|name|list|identify|read|count|translate|summari[sz]e)\b|\w/\w"
    r"|\b(can|could|will|would) (you|i|we|someone|somebody|anyone|anybody) (?!(see|spot)\b)"
)


def asks_yes_or_no(text: str) -> bool:
    """Whether English text ends in one yes-or-no question, or asks for such an answer.

    In doubt it says no: an open answer can still be "Yes", but a closed one can be nothing else.
    """
    if _demands_yes_or_no(text):
        return True
    unquoted = " ".join(_QUOTATION.sub("", text.lower()).split())
    *earlier, last = _SENTENCE_END.split(unquoted)
    if _WANTS_MORE.search(unquoted) or any(sentence.endswith("?") for sentence in earlier):
        return False
    if _OPENS_AN_ORDER.match(last) and not last.endswith("?"):
        return False
    return bool(_OPENS_CLOSED.match(last))


def _demands_yes_or_no(text: str) -> bool:
    text = text.lower().strip()
    return bool(_STARTS_WITH_THE_FORM.match(text) or _ENDS_WITH_THE_FORM.search(text[-100:]))
