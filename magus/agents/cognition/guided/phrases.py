"""Cutting a request where one wish may end and another begin. The agents judge what each means."""

import re
from collections.abc import Sequence
from itertools import pairwise

MAX_PHRASES = 16

_QUESTION_MARKS = ("?", "\uff1f")
_SENTENCE_ENDS = (*_QUESTION_MARKS, ".", "!", "\n", "。", "\uff01")
_JOINING_WORDS = r"(?:and|then|plus|but|also|along with|with|without|including)\b"
_QUOTATION_OR_BOUNDARY = re.compile(
    rf'"[^"\n]*"|“[^“”\n]*”|(?P<boundary>[.?!;:,]\s+|\n\s*|[。\uff1f\uff01\uff0c]|\s(?={_JOINING_WORDS}))',
    re.IGNORECASE,
)
_OPENING_TAG = re.compile(  # but none that holds what the user typed
    r"<(?![\w-]{0,40}(?:query|question|request))([\w-]{1,40})(?: [^<>]{0,500})?>"
)
_MAX_TAGS = 64  # each that is never closed costs a pass over the text
_JOINING_WORD = re.compile(rf"\b{_JOINING_WORDS}|\balong\b|\d+[.)]|[\W_]", re.IGNORECASE)


def split(text: str) -> list[str]:
    """They join to the text again. The middle of a long one, such as a pasted page, stays whole."""
    cuts = [0]
    for match in _QUOTATION_OR_BOUNDARY.finditer(text):
        if match["boundary"] and _says_something(
            text[max(cuts[-1], match.end() - 80) : match.end()]
        ):
            cuts.append(match.end())
    if len(cuts) > 1 and not _says_something(text[cuts[-1] :]):
        cuts.pop()
    if len(cuts) > MAX_PHRASES:
        cuts = cuts[: MAX_PHRASES // 2] + cuts[-MAX_PHRASES // 2 :]
    return [text[start:stop] for start, stop in pairwise([*cuts, len(text)])]


def without_pasted(text: str) -> str:
    """Front ends paste a chat or a page between tags, and its wishes are not the request."""
    kept, end = [], 0
    for _ in range(_MAX_TAGS):
        if not (tag := _OPENING_TAG.search(text, end)):
            break
        closed_at = text.find(closing := f"</{tag[1]}>", tag.end())
        kept.append(text[end : tag.end() if closed_at < 0 else tag.start()])
        end = tag.end() if closed_at < 0 else closed_at + len(closing)
    rest = "".join(kept) + text[end:]
    return rest if rest.strip() else text


def whole_questions(phrases: Sequence[str]) -> list[int]:
    """The indexes of the phrases that are a question from its first word to its mark."""
    return [
        index
        for index, (before, phrase) in enumerate(pairwise([".", *phrases]))
        if before.rstrip(" ").endswith(_SENTENCE_ENDS) and phrase.rstrip().endswith(_QUESTION_MARKS)
    ]


def _says_something(text: str) -> bool:
    return bool(_JOINING_WORD.sub("", text))
