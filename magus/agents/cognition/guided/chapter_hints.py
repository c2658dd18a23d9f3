"""Whether an English request is for a recording's chapters, and not about a book's."""

import re

from magus.agents.replies import labelled, labelling, pick
from magus_runtime.llm.client import ModelClient

_LEAST_BELIEF = 0.1  # so only a model that is sure overrules the words

_SOURCE = r"(this|it|(the|this|my|that) (whole )?(?!(text)?book|novel|course)\w+( \w+)?)"
_LISTS = r"(chapters|chapter (list|mark(er)?s|titles|times\w*|headings|breaks)|table of contents)"
_CHAPTERS = re.compile(
    r"(^|\b(give|show|print|get|need|want|like|make|create|generate|add|provide|list|write|find"
    r"|suggest|produce|extract|output|have|please|are|is|what's)( me| us| out| up)? )"
    rf"((an?|the|its|all|some|list of|titled|youtube|video|timestamped|th\w+ \w+'s) )*{_LISTS}"
    rf"(\W*$|,? (please|with|and)\b| (of|for|in|from|to) {_SOURCE}(\W*$|,? (please|with|and)\b))"
    r"|\b(split|divide|break|cut|segment|organi[sz]e|turn)\b.{0,40}"
    r"\binto (\w+ )?(chapters|sections)\b|\bchapteri[sz]e\b"
    r"|\b(what|which|how many) chapters (are there|(does|are in) (it|th\w+ (video|recording|talk)))"
    r"|\b(when|where) does (each|every) (chapter|section) (start|begin)"
)
_TASK = "Say what each request is for. chapters: a recording's table of contents. other: the rest."
_EXAMPLES = (
    ("List the chapters", "chapters"),
    ("Which chapters of the novel does she like?", "other"),
    ("Break this talk into sections", "chapters"),
    ("How does he cut the pipe into sections?", "other"),
    ("I need a table of contents for the video", "chapters"),
    ("What is chapter 3 about?", "other"),
)


def suggests_chapters(text: str) -> bool:
    text = " ".join(text.lower().split())
    is_of_a_deed = re.match(r"(how|why|who) (?!many)", text)
    return bool(_CHAPTERS.search(text)) and not is_of_a_deed


async def wants_chapters(model: ModelClient, text: str) -> bool:
    if not suggests_chapters(text):
        return False
    beliefs = await pick(model, labelling(_TASK, labelled(_EXAMPLES), text), ["chapters", "other"])
    return not beliefs or beliefs[0] >= _LEAST_BELIEF
