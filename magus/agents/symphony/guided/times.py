"""The times that an English question names."""

import re
from typing import NamedTuple

_INSTANT_S, _EDGE_S = 2, 6  # either side of a named time; "at the end"
_EDGE_SHARE = 0.1  # of a recording; the end of a film is more than its last seconds
_UNITS_S = {"s": 1, "m": 60, "h": 3600}
_COUNTING = """one two three four five six seven eight nine ten eleven twelve thirteen fourteen
fifteen sixteen seventeen eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety"""
NUMBER_WORDS = dict(zip(_COUNTING.split(), [*range(1, 20), *range(20, 100, 10)], strict=True))

_NUMBER, _WORD = r"\d{1,6}(?:\.\d{1,3})?", rf"(?:{'|'.join(NUMBER_WORDS)})\b"
_HOURS, _MINUTES, _SECONDS = r"(?:hour|hr)s?\b", r"min(?:ute)?s?\b", r"sec(?:ond)?s?\b"
_UNIT = f"(?:{_HOURS}|{_MINUTES}|{_SECONDS})"
_PLUS = rf",? (?:and )?{_NUMBER} ?"
_AMOUNT = (
    rf"{_NUMBER}[ -]?(?:{_HOURS}(?:{_PLUS}{_MINUTES})?(?:{_PLUS}{_SECONDS})?"
    rf"|{_MINUTES}(?:{_PLUS}{_SECONDS})?|{_SECONDS})"
)
_CLOCK = r"(?:\d{1,2}:)?\d{1,3}:[0-5]\d(?:\.\d+)?(?![\d:]| ?[ap]\.?m\b)"
_TIME = rf"(?:{_CLOCK}|{_AMOUNT}|minute {_NUMBER})"
_LINK = r" ?(?:and|to|until|-|\u2013) ?"
_VIDEO = r"th(?:e|is) (?:video|recording|clip|film|talk)"

_SPELLED = re.compile(rf"\b{_WORD}(?:[ -]{_WORD})?(?=(?:{_LINK}\w+)?[ -]{_UNIT})")
# A score, a verse or a clock on a wall has no preposition before it.
_NAMED = re.compile(
    r"(?:\b(?:(?P<side>after|before|until)|at|around|near|between|from|time(?:stamp)?)"
    rf" (?:about |the )?|(?:^|[(\[]|\b(?:in|during) )(?={_CLOCK})"
    rf"|\b(?={_CLOCK}{_LINK}{_CLOCK})"
    rf"|\b(?={_AMOUNT} in(?:to {_VIDEO}|\W*$)))"
    rf"(?P<first>{_TIME}|{_NUMBER}(?={_LINK}{_AMOUNT}))(?:{_LINK}(?P<last>{_TIME}))?"
    rf"(?P<onward> on(?:wards?)?\b(?! \w)| (?:to|until) the end\b)?"
    rf"(?: mark\b| into {_VIDEO})?(?! of (?!{_VIDEO}))"
    rf"|\b(?:(?:in|during) the )?(?P<end>first|last|final) (?P<length>{_AMOUNT}|{_UNIT})"
    rf"|\b(?:at|in) the (?:very )?(?P<edge>start|beginning|end)\b(?! of (?!{_VIDEO}))"
)
_ORDINALS = "first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth"
_PLACES = {word: n for n, word in enumerate(_ORDINALS.split(), 1)} | {"last": -1, "final": -1}
_SLIDE = re.compile(
    rf"\bslide (?:number |no\.? ?|#)?(?P<number>\d{{1,3}}\b(?!:)|{_WORD})"
    rf"|\b(?P<place>{'|'.join(_PLACES)}|\d{{1,3}}(?:st|nd|rd|th)) slide\b"
)


class TimeWindow(NamedTuple):
    """Negative times count from the end."""

    start_s: float
    end_s: float
    is_edge: bool = False
    slide_s: float | None = None  # if it is a slide's, when the most of its print is shown

    def within(self, duration_s: float) -> tuple[float, float] | None:
        stretch = max(1, _EDGE_SHARE * duration_s / _EDGE_S) if self.is_edge else 1
        start_s, end_s = stretch * self.start_s, stretch * self.end_s
        start_s = start_s if start_s >= 0 else max(0, duration_s + start_s)
        return (start_s, min(end_s, duration_s)) if start_s < duration_s else None


WHOLE = TimeWindow(0, float("inf"))


def named_windows(question: str) -> list[TimeWindow]:
    found = _NAMED.finditer(_plain(question))
    # The pattern can be left with half of "between 20 and 30 minutes of exercise".
    whole = (
        match for match in found if match["last"] or not re.fullmatch(_NUMBER, match["first"] or "")
    )
    return list(dict.fromkeys(map(_window, whole)))


def named_slide(question: str) -> int | None:
    """From 1, or -1 for the last."""
    if not (match := _SLIDE.search(_plain(question))):
        return None
    word = match["number"] or match["place"]
    return NUMBER_WORDS.get(word) or _PLACES.get(word) or int(word.rstrip("stndrh")) or None


def without_times(question: str) -> str:
    """In lower case, on one line, and with a slide's number left out too."""
    return " ".join(_SLIDE.sub("slide", _NAMED.sub("", _plain(question))).split())


def _window(match: re.Match[str]) -> TimeWindow:
    if not (first := match["first"]):
        length_s = _seconds(match["length"] or "") or _EDGE_S
        is_start = (match["end"] or match["edge"]) in ("first", "start", "beginning")
        start_s, end_s = (0, length_s) if is_start else (-length_s, float("inf"))
        return TimeWindow(start_s, end_s, is_edge=bool(match["edge"]))
    last = match["last"] or first
    if re.fullmatch(_NUMBER, first):  # from 2 to 5 minutes
        first += re.findall(_UNIT, last)[0]
    start_s, end_s = sorted(map(_seconds, (first, last)))
    side = match["side"]
    if start_s == end_s and (side == "after" or match["onward"]):
        return TimeWindow(start_s, float("inf"))
    if start_s == end_s and not (side and end_s):
        return TimeWindow(max(0, start_s - _INSTANT_S), start_s + _INSTANT_S)
    return TimeWindow(start_s if start_s < end_s else 0, end_s)


def _seconds(time: str) -> float:
    if ":" in time:
        return sum(float(part) * 60**power for power, part in enumerate(reversed(time.split(":"))))
    amounts = re.findall(rf"({_NUMBER})?[ -]?({_UNIT})", re.sub(r"^minute (.+)", r"\1 min", time))
    return sum(float(number or 1) * _UNITS_S[unit[0]] for number, unit in amounts)


def _plain(text: str) -> str:
    def digits(match: re.Match[str]) -> str:
        return str(sum(NUMBER_WORDS[word] for word in re.split("[ -]", match[0])))

    text = _SPELLED.sub(digits, " ".join(text.lower().split()))
    return re.sub(rf"\bminutes? ({_NUMBER}{_LINK}{_NUMBER})\b(?![:.]\d)", r"\1 minutes", text)
