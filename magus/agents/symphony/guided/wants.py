"""What kind of answer a question wants. All but a `thing` are computed, and not generated."""

import math
import re
from typing import get_args

from magus.agents.cognition.guided.chapter_hints import suggests_chapters
from magus.agents.replies import labelled, labelling
from magus.agents.symphony.guided import prompts
from magus.agents.symphony.guided.context import GuidedContext, Want
from magus.agents.symphony.guided.question_form import PRINT, Form, counts_slides
from magus.agents.symphony.guided.times import without_times

# So only a model that is sure overrules the words. The default one is right half of the time.
_HINT_LOG_ODDS, _LEAST_BELIEF = 3.7, 0.02

_TIMES = r"(times?|occasions?|moments?|appearances?|occurrences?|instances?|sightings?|showings?)"
_PLACES = rf"({_TIMES}|(time ?(stamp|code|range)|point|place|part|bit|scene|shot|clip|segment)s?)"
_NUMBER = re.compile(
    rf"\bhow (often|frequently)\b(?! (does|do|should) .* (a|per|each) (day|week|month|year))"
    rf"|\b(how many|number of|count( the| all)?) (\w+ ){{0,2}}({_TIMES}|scenes|shots|clips)\b"
    rf"|\bcount\b.*\b{_TIMES}|^tally\b"
)
_ALL = re.compile(
    rf"\b(every|each|all( of)?( the)?) (?!(part|place|point)s? of){_PLACES}\b"
    rf"|\bat (what|which) ({_TIMES}|time ?stamps?|points?)\b(?! of (day|year))"
    rf"|\b(what|which) (time ?stamps?|{_PLACES} (of|in) the (video|recording|film))\b"
    rf"|\b(list|find|give|show|name)( me)? (the |all )*({_TIMES}|time ?stamps?|when|where)\b"
    r"|^what('s| is| was) the (first|last|final) (appearance|sighting|showing|occurrence) of\b"
    r"|\b(whenever|if so,? (when|where|at))\b|(\band|,) (when|at what times?)\W*$"
)
_LAST = re.compile(r"\b(last|final|latest|most recent(ly)?)\b")
_FIRST = re.compile(r"\b(first|earliest)\b")
_REQUEST = (
    r"(^|\b(give|show|print|get|need|want|like|make|provide|output|write|send|have|please)"
    r"( me| us| out)? |\b(can|could|would) you |^what('s| is| are) )(an? |the |its )?"
)
_WORDS = re.compile(
    rf"{_REQUEST}((full|whole|entire|complete) )?(transcri(pt|ption|be)|subtitles|captions)"
    r"(\W*$|,? (please|of|for|this|the|it|all|every\w+|what)\b)|\bword for word\b"
    rf"|{_REQUEST}(full|whole|entire|complete) (text|dialogue|script)\b"
    r"|\b(write|type) (out|down|up)\b.*\b(said|says?|spoken|speech|words|dialogue)\b"
    r"|\b(everything|all) (that('s| is| was) |they |she |he )?(said|says?|spoken)\W*$"
)
_TEXT = re.compile(
    rf"^what (does|do|did) .{{0,40}}{PRINT}.{{0,30}}\b(say|read|state)\b"
    rf"|^what('s| is| was) (written|printed|on (the \w* ?)?slide)"
    r"|^what('s| is| was) the (title|head(ing|line)) (of|on) (the \w* ?)?slide"
    rf"|{_REQUEST}(read|transcribe|type (up|out)|text|words|wording|contents?)\b.{{0,20}}{PRINT}"
)
_LIST = re.compile(
    r"\b(scene by scene|shot by shot|a timeline|break (it|the \w+) down"
    r"|(each|every|all the|list the) scenes?\W*$)"
)


async def want_of(context: GuidedContext) -> Want:
    wants, hint = get_args(Want), hint_of(context.text, context.form)
    prompt = labelling(prompts.WANT, labelled(prompts.WANT_EXAMPLES), context.text)
    beliefs = await context.pick("planning", prompt, wants) or [1.0] * len(wants)
    odds = [
        math.log(belief + _LEAST_BELIEF) + _HINT_LOG_ODDS * (want == hint)
        for want, belief in zip(wants, beliefs, strict=True)
    ]
    return wants[odds.index(max(odds))]


def hint_of(question: str, form: Form) -> Want:
    text = without_times(question)
    if suggests_chapters(text):
        return "chapters"
    if _TEXT.search(text):
        return "sign"
    if _WORDS.search(text) and not form.summarises:
        return "words"
    if _NUMBER.search(text) or counts_slides(text):
        return "number"
    if _LIST.search(text):
        return "list"
    if form.asks_only_when or _ALL.search(text):
        return "last" if _LAST.search(text) else "first" if _FIRST.search(text) else "times"
    return "thing"
