"""What English words suggest about a wish for media. They set how sure the model has to be.

A small model takes nearly any request with "make" or "draw" for a wish for a picture. No word
starts a generator, and a model that is sure needs none.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from magus.agents.cognition.guided import phrases

_NOUNS = {
    "image": """image picture pic photo photograph drawing painting sketch illustration portrait
        poster logo icon banner flyer wallpaper thumbnail diagram art artwork cartoon comic still
        snapshot postcard sticker watercolou?r visual graphic infographic render""",
    "video": "video clip film movie animation footage gif trailer teaser time-?lapse reel",
    "audio": """audio sound soundtrack soundscape music noise melody tune jingle ringtone ambience
        recording track beat lullaby""",
}
_WRITINGS = """list table plan schedule summary report essay story poem letter email message tweet
    post caption title name slogan script code function query prompt recipe quiz question joke
    riddle example analogy comparison distinction parallel conclusion lesson idea tip word lyric
    paragraph sentence text note outline argument description review explanation fact chapter
    timestamp"""


def _any_of(nouns: str) -> str:
    return rf"\b(?:{'|'.join(nouns.split())})s?\b"


def noun_pattern(*modalities: str) -> str:
    return _any_of(" ".join(_NOUNS[modality] for modality in modalities))


_MEDIUM, _WRITING = noun_pattern(*_NOUNS), _any_of(_WRITINGS)
_LEADS_AN_OBJECT = r"(?:an?|the|out|me|this|your\w*)\b"  # so that "sketch" before it is a verb
_NOUN = re.compile(
    rf"(?P<writing>{_WRITING})|{_MEDIUM}(?! {_WRITING}| {_LEADS_AN_OBJECT})|^show .*\blooks? like"
)
_VERB = re.compile(
    r"\b(?:(?P<depicts>(?:re)?(?:draw|paint)|sketch|illustrate|animate|depict|visuali[sz]e|film"
    r"|shoot|record|hum|sing|hear|listen to|watch|see)|make|create|generate|design|compose|produce"
    r"|render|show|play|give|need|want|like|love|turn|bring|add|change|put|remove)\b"
    r"(?: (?:me|us|up|out)\b)*(?! to\b) ?(?P<object>.*)"
)
_END_OF_OBJECT = re.compile(
    r" (?:of|for|in|on|at|to|by|about|between|from|into|using|that|which|where|as|over)\b|[^\w '-]"
)
_POINTS = re.compile(r"(?:it|this|that|them|these|those|him|her)\b|$")
_ARTICLE = re.compile(r"^(?:an?|some) ")
_AS_A_VERB = re.compile(r"\bsounds? (?=more|less|like|a bit|better|\w+(?:er|al|ly|ent|ive|ite)\b)")
_BY_WORDS = re.compile(
    rf"\b(?:with|using|in|through) (?:[\w-]+ ){{0,3}}{_WRITING}(?! (?!and|of|from|about)\w)"
)
_PASTE = re.compile(
    r"(\b(?:make|turn|re\w+|fix|translate|summari[sz]e|shorten|edit|improve) "
    r"(?:this|these|the|my)\b[^:]{0,60}):.*",
    re.DOTALL,
)
_OPENING = r"(?:(?:and|then|but|also|now|please|help me|(?:can|could|would|will) you) )*"
_QUESTION = re.compile(
    rf"{_OPENING}(?:(?:(?:show|tell) (?:me|us) )?(?:wh(?:ere|en|ich|ose|o|y|at)|how)"
    r"|(?:is|are|was|were|does|did)|do (?:i|we|they|you (?:see|hear|know)))\b"
)
_SUGGESTS = re.compile(  # "How about a sketch?" is no question
    r"\b(?:(?:how|what) (?:about|if)|why (?:not|don)|(?:look|sound)s? like|would|possible|able"
    r"|any (?:way|chance))\b"
)
_LOOKS_INTO = re.compile(
    rf"{_OPENING}(?:find|locate|search|look|spot|(?:pin)?point|check|count|identify|detect|scan"
    r"|inspect|examine|study|analy[sz]e|read|list|describe|track|(?:jump|skip|go|take me) to"
    r"|(?:(?:show|give) (?:me|us) )?(?:all )?(?:the|each|every) (?:part|moment|time|scene)s? "
    rf"(?:in|of|with|when|where)|show (?:me|us) the .+ in (?:th\w+|my) {_MEDIUM}$)\b"
)
_REFUSAL = (
    r"(?:\b(?:no|not|never|without|cannot|avoid|refuse|unable|forbidden|disabled)\b|n['\u2019]t\b)"
)
_ONLY_WORDS = re.compile(
    r"\b(?:only|plain|just)\b[^.]{0,30}\b(?:text|words)\b|\b(?:text|words)[- ]only\b"
)
_ANY_MEDIA = r"\b(?:media|files?|anything but)\b"
# "No offensive images" forbids only some.
_BEFORE_A_BARE_NOUN = (
    r"(?:^\W*|[,/:] ?|\b(?:no|any|an?|n?or|and|with|without|(?:generat|creat|produc|mak|includ|us)"
    r"(?:e|ing)|draw|send|show|output|return|attach|avoid) )"
)
_MAKES = {"image": "draw|paint", "video": "animate", "audio": "sing|compose"}


class MediaHint(NamedTuple):
    thing: str = ""  # to be made, if the words do not say whether it is media
    is_depicted: bool = False  # by a verb such as "draw", and not such as "create"


def hints_of(text: str, has_media: bool) -> list[MediaHint]:
    """One for each phrase that may wish for media. With `has_media`, "it" may be that media."""
    text = _AS_A_VERB.sub("", _PASTE.sub(r"\1", text.lower()))
    found = []
    for sentence in re.split(r"[.?!;\n]", text[:2000] + text[2000:][-2000:]):
        for phrase in _without_inquiries(sentence, has_media):
            verb, noun = _VERB.search(phrase), _NOUN.search(phrase)
            if re.match(rf"(?:\w+ ){{0,2}}\w*{_REFUSAL}(?! forget)", phrase):
                continue
            thing = _END_OF_OBJECT.split(verb["object"])[0] if verb else ""
            if noun and not noun["writing"]:
                found.append(MediaHint())
            elif not verb or re.search(_WRITING, thing) or (noun and noun.start() < verb.start()):
                continue
            elif _POINTS.match(thing) or (has_media and thing.startswith("the ")):
                found += [MediaHint()] if verb["depicts"] or has_media else []
            elif not _BY_WORDS.search(sentence):
                found.append(MediaHint(_ARTICLE.sub("", thing), bool(verb["depicts"])))
    return found


def _without_inquiries(sentence: str, has_media: bool) -> Iterator[str]:
    """A medium that is asked about or looked for is not wished for. That lasts until a new verb."""
    inquires = False
    for phrase in map(str.strip, phrases.split(sentence)):
        asks = _QUESTION.match(phrase) and not _SUGGESTS.search(phrase)
        if asks or (has_media and _LOOKS_INTO.match(phrase)):
            inquires = True
        elif _VERB.search(phrase):
            inquires = False
        if not inquires:
            yield phrase


def names_a_product(text: str) -> bool:
    """A medium, or a kind of writing."""
    return bool(re.search(f"{_MEDIUM}|{_WRITING}", text))


def seems_to_forbid(instructions: str, modality: str) -> bool:
    every = rf"{_BEFORE_A_BARE_NOUN}{noun_pattern(modality)}(?! (?:of|that|with|showing)\b)"
    named = rf"{every}|\b(?:{_MAKES[modality]})\b|{_ANY_MEDIA}"
    return any(
        _ONLY_WORDS.search(sentence)
        or (re.search(_REFUSAL, sentence) and re.search(named, sentence))
        for sentence in re.split(r"[.!;\n]", instructions.lower())
    )
