"""How far one generated reply can be trusted by itself.

A model is sure of whatever it copies, be that right or wrong. So the mean probability of all its
tokens rises when it reads back a guess, and is highest of all in a loop.
"""

import re
from collections.abc import Iterable, Sequence
from itertools import accumulate
from statistics import fmean

from magus_runtime.index.keywords import EMPTY_WORDS, spaced
from magus_runtime.llm.calls import Generation

COPY_SCORE = 0.6  # the most for a reply that has no word of its own
LOOP_SCORE = 0.1

_WORD = re.compile(r"\d+(?:[.,/:-]\d+)*|[^\W\d_]+")
_MAX_PERIOD, _MIN_ROUNDS = 128, 3
_MIN_LOOP_TOKENS, _MIN_WORDLESS_LOOP_TOKENS = 96, 192  # rows of a table repeat by right
_ECHO_WORDS = 4


def words(text: str) -> list[str]:
    """A number or a date is one, with the marks inside it."""
    return _WORD.findall(spaced(text))


def own_score(reply: Generation, prompt_text: str) -> float | None:
    """The mean probability of the words that are neither filler, copied nor repeated."""
    if not reply.probabilities or len(reply.token_texts) != len(reply.probabilities):
        return reply.confidence
    text, known = "".join(reply.token_texts), {*words(prompt_text.lower()), *EMPTY_WORDS}
    is_own = [False] * len(text)
    for match in _WORD.finditer(text):
        if not known.issuperset(parts := words(match[0].lower())):
            known.update(parts)
            is_own[match.start() : match.end()] = [True] * len(match[0])
    stops = accumulate(map(len, reply.token_texts))
    tokens = zip(reply.probabilities, reply.token_texts, stops, strict=True)
    own = [p for p, token, stop in tokens if any(is_own[stop - len(token) : stop])]
    return fmean(own) if own else min(COPY_SCORE, fmean(reply.probabilities))


def loop_in(tokens: Sequence[str]) -> str | None:
    """What they repeat at their end, if that has gone on for long."""
    for period in range(1, min(_MAX_PERIOD, len(tokens) // _MIN_ROUNDS) + 1):
        if tokens[-1] == tokens[-1 - period]:
            cycle = "".join(tokens[-period:])
            least = _MIN_LOOP_TOKENS if any(map(str.isalpha, cycle)) else _MIN_WORDLESS_LOOP_TOKENS
            length = max(least, _MIN_ROUNDS * period)
            if length <= len(tokens) and tokens[period - length :] == tokens[-length:-period]:
                return cycle
    return None


def is_repetitive(text: str) -> bool:
    """Whether most of it was said before, as in a loop that counts its rounds."""
    phrases = _phrases([word for word in words(text.lower()) if not word[0].isdigit()])
    return len(phrases) >= 16 and 3 * len(set(phrases)) < len(phrases)


def echoes(text: str, instructions: Iterable[str], question: str) -> bool:
    """Whether it opens with our words to the model, and not with an answer."""
    opening = _phrases(words(text.lower()))[:2]
    ours = {phrase for line in instructions for phrase in _phrases(words(line.lower()))[:2]}
    return bool(ours.intersection(opening).difference(_phrases(words(question.lower()))))


def _phrases(said: Sequence[str]) -> list[tuple[str, ...]]:
    return [tuple(said[i : i + _ECHO_WORDS]) for i in range(len(said) - _ECHO_WORDS + 1)]
