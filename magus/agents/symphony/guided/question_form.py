"""The form of an English question, as far as its words give it away."""

import re
from typing import NamedTuple

from magus.agents.symphony.guided.times import without_times
from magus.pipeline.question import asks_yes_or_no
from magus_runtime.index.keywords import search_terms

_VIDEO = r"(the |this )?(video|recording|film|clip|talk)"
_OCCURS = r"(happen|come|came|shown|seen|appear|occur)\w*"

_WHEN = re.compile(
    r"(^|[,.?;] |\band )(when('s| (do|did|is|are|was|were|can))|at (what|which) "
    rf"(time(?! of)|point|moment|minute)|what time (do|did)|where in {_VIDEO})"
)
_MORE = re.compile(r"([,.?;] |\band )(?!when\b)(wh|how\b|is\b|are\b|does\b|describe\b)")
_NEIGHBOUR = re.compile(
    rf"^(what|which|who)( \w+){{0,4}}? (({_OCCURS}|scene) (\w+ly |right |just )?"
    r"(?P<side>after|before) (?!the other)|(?P<verb>follow|precede)(s|e?d) (?!by\b))"
)
_SHOWING = re.compile(
    rf"\b(first|last) (time|showing|{_OCCURS})|\b{_OCCURS} (first|last)\b|\bat first\b"
)
_RANK = re.compile(
    r"\b(first|last|second|third|earlier|earliest|later|latest|sooner)"
    r"( ?([,:;?.]|$)| (in|of|among|than|to|one|thing)\b)|\b(before|after) the other"
)
_SEVERAL = re.compile(
    r"\b(what|which|correct|right|chronological) (order|sequence)\b|\b(order|sequence) (of|in) "
    r"|\bcompare\b|\bdifferences? between\b"
)
_WHICH_IS_SHOWN = re.compile(
    r"\bwhich\b.{0,30}\b(these|following|one)\b.{0,30}\b(appears?|shown|seen|visible|featured|"
    rf"missing|absent)( (anywhere )?(in|from) {_VIDEO})?\W*$"
)
_WHOLE = re.compile(
    r"\b(summar\w+|overview|gist|topics?|themes?|sentiment)\b"
    r"|\b(main|key) (points?|ideas?|messages?|events?)\b"
    rf"|\b(mood|tone|kind|sort|type) of {_VIDEO}|\boverall (mood|tone)\b"
    rf"|\b({_VIDEO}|it|this) (\w+ly )?about\W*$"
    rf"|\b(describe|happens in) (the whole |the entire )?{_VIDEO}\W*$"
)
_SPEECH = re.compile(
    r"\b(sa(y|ys|id)|mention\w*|speak\w*|spoke\w*|talk\w*|told|hear(s|d|ing)?|narrat\w+|words?|"
    r"discuss\w*|explain(s|ed)|according|transcript)\b"
)
_NAME = re.compile(r"\b(called|named)\b")
_VERBATIM = re.compile(r"^what (is|was) (being )?said\b|^what (do|does|did) [\w ]{1,30} say\b")
_SIGHT = re.compile(r"\b(colou?r\w*|wear\w*|looks?|appears?|shown?|see|seen|visible|on screen)\b")
PRINT = (
    r"\b(slides?|screen|signs?|(white|black)?board|label|title|heading|poster|written|printed)\b"
)
_SAYING = re.compile(
    r"\b(sa(y|ys|id)|mention\w*|discuss\w*|(talk|speak|spoke)\w* (about|of)|the (word|phrase)"
    r"|(bring|brought|come|came)s? up|refers? to)\b"
)
_REMARK = re.compile(
    r"\b((sa(y|ys|id)|tells?|told)( \w+)? (about|of)|mention\w*|discuss\w*|according to)\b"
)
_REASON = re.compile(r"^(why|how come|for what)\b|\b(reason|cause)\b")
# They ask for a count, a time or an account, and name nothing to look for.
_ASKING = """
times often frequently ever every each list find give count number occasions moments timestamps
first final latest point going see seen visible events occur occurs take takes place walk through
part section scenes show shows please summarise summarize summary go goes went occurred
everything things anything action explain recap rundown overview account footage clip segment period
during stretch range displayed showing just exactly briefly
"""
_DECK = "total deck presentation lecture used different"
_PRONOUN = re.compile(r"\b(its?|he|him|his|she|her|they|them|their)\b")
_NEGATION = re.compile(
    r"\b((?<!yes or )(?<!yes/)no|not|never|except|missing|absent|without|revers\w+|backwards?)\b"
    r"|n['\u2019]t\b"
)


class Form(NamedTuple):
    asks_when: bool
    asks_only_when: bool
    asks_which_is_shown: bool
    asks_for_words: bool  # as they were said
    asks_a_name: bool
    neighbour: int  # 1 for "what comes after", -1 for "what comes before", else 0
    showing: int | None  # 0 for a thing's first showing, -1 for its last
    compares: bool  # several scenes
    asks_why: bool
    is_of_saying: bool  # as "When is Oslo mentioned?" is, and "When was it founded?" is not
    is_of_a_remark: bool  # its answer is in someone's words, spoken or written
    summarises: bool
    is_broad: bool
    has_subject: bool
    is_of_speech: bool
    is_of_sight: bool
    is_negated: bool
    points_back: bool  # to the subject of an earlier question


def without_source(text: str) -> str:
    """Whoever speaks seldom names themselves, so a search must not ask for that."""
    return re.sub(r"\baccording to (the |this )?\w+|\b(does|did) the \w+ (say|claim)\b", "", text)


def subject_terms(text: str) -> list[str]:
    """The word "final" asks in "the final time", and names in "the final exam"."""
    terms = [term for term in search_terms(text) if term not in _ASKING.split()]
    is_in_a_name = not set(re.findall(r"\bthe final (\w+)", text.lower())).isdisjoint(terms)
    return ["final"] * is_in_a_name + terms


def counts_slides(question: str) -> bool:
    """All of them, and not those that have something."""
    text = without_times(question)
    terms = set(subject_terms(text)) - set(_DECK.split())
    return terms == {"slides"} and bool(re.search(r"\b(how many|number of|count)\b", text))


def form_of(question: str) -> Form:
    text, is_yes_or_no = without_times(question), asks_yes_or_no(question)
    asks_when, has_subject = bool(_WHEN.search(text)), bool(subject_terms(text))
    neighbour = 0
    if match := _NEIGHBOUR.search(text):
        neighbour = 1 if (match["side"] or match["verb"]) in ("after", "follow") else -1
    if is_yes_or_no:
        ranks = bool(_RANK.search(text) or re.search(r"\b(before|after)\b", text))
    else:
        ranks = bool(_RANK.search(text) and re.search(r"\b(which|what|who)\b", text))
    showing = _SHOWING.search(text)
    if asks_when or (showing and re.search(r"\b(when|for the|the (first|last) time)\b", text)):
        ranks = False  # of one thing's showings
    asks_which_is_shown = bool(_WHICH_IS_SHOWN.search(text)) and not ranks
    compares = asks_which_is_shown or (not neighbour and (ranks or bool(_SEVERAL.search(text))))
    # A slide says things too.
    spoken = re.sub(rf"{PRINT}( [\w']+){{0,3}} (says?|said)\b", "", text)
    return Form(
        asks_when=asks_when,
        asks_only_when=bool(_WHEN.match(text)) and not _MORE.search(text),
        asks_which_is_shown=asks_which_is_shown,
        asks_for_words=bool(_VERBATIM.match(text)) and not has_subject,
        asks_a_name=bool(_NAME.search(text)),
        neighbour=neighbour,
        showing=None if not showing else -1 if "last" in showing[0] else 0,
        compares=compares,
        asks_why=bool(_REASON.search(text)),
        is_of_saying=bool(_SAYING.search(spoken)),
        is_of_a_remark=bool(_REMARK.search(spoken)),
        summarises=bool(_WHOLE.search(text)),
        is_broad=bool(_WHOLE.search(text)) or not (has_subject or compares),
        has_subject=has_subject,
        is_of_speech=bool(_SPEECH.search(spoken)),
        is_of_sight=bool(_SIGHT.search(text) or re.search(PRINT, text)),
        is_negated=bool(_NEGATION.search(text)),
        points_back=bool(_PRONOUN.search(text)) and len(subject_terms(text)) <= (not asks_when),
    )
