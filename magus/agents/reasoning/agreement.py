"""From several readings of a page to one answer, and how likely that is to be right.

Each reading is a witness, who is right with some probability and else names one of a few wrong
answers. So witnesses who agree multiply their odds, and one who dissents takes a share. A reading
counts for more if the recognised text has what it claims. docs/performance.md has the calibration.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from magus.agents.choices import pool_beliefs
from magus.agents.reasoning.answering import Answer
from magus.agents.reasoning.claims import Claim
from magus.agents.reasoning.scoring import COPY_SCORE, LOOP_SCORE

# Few, because readings by one model share its mistakes.
_WRONG_ANSWERS = 4
# That a reading is right if what it claims is printed: one that had all the text, and any other.
_PRINTED, _PRINTED_IN_PART = COPY_SCORE, 0.5
_LABELLED = 0.85  # the line is a second witness
_UNPRINTED_SHARE = 0.35  # of its own score, if it claims what should be printed and is not
_DERIVED_SCORE = 0.85  # so sure of words of its own, one that had all the text has worked them out
_UNSCORED = 0.5
_LATER_SHARE = 0.8  # of its own score, so that with no evidence either way the plain answer stands
# Of the log-probabilities of a closed answer.
_WEIGHTS = {"root": 0.3, "read_text": 0.7, "zoom": 0.4, "more_tiles": 0.5}
_LEAST_PROBABILITY = 1e-3  # so that no one reading has a veto
_LEAST_OF_A_CROP = 0.05  # what it does not show may be elsewhere


class Reading(NamedTuple):
    action: str  # "root" for the plain answer
    answer: Answer
    claim: Claim
    support: float | None  # the share of the claim that is printed; None if nothing is
    has_all_text: bool = False
    is_off_kind: bool = False  # a bare number, where the plain answer shows that a date is wanted
    is_labelled: bool = False  # it is printed on the only line that has the question's words

    @property
    def is_borne_out(self) -> bool:
        return self.support == 1 and not self.is_off_kind

    @property
    def reliability(self) -> float:
        score, claim = _UNSCORED if self.answer.score is None else self.answer.score, self.claim
        if not self.answer.text or score == 0 or self.answer.is_loop:
            return min(score, LOOP_SCORE) / _WRONG_ANSWERS
        if self.support is None:
            return min(score, COPY_SCORE) * (1 if self.action == "root" else _LATER_SHARE)
        if self.is_labelled and self.is_borne_out:
            return _LABELLED
        has_figure = any(len(number) > 1 for number in claim.numbers)  # one digit is a count
        if self.has_all_text and score >= _DERIVED_SCORE and (has_figure or self.action == "root"):
            return _PRINTED

        # What it is worth with nothing printed to bear it out.
        alone = min(score, _PRINTED_IN_PART)
        if self.has_all_text and not claim.is_short:
            alone = _PRINTED_IN_PART  # a paraphrase has low probabilities, right or wrong
        elif has_figure or self.action == "zoom":
            alone = _UNPRINTED_SHARE * min(score, COPY_SCORE)
        elif self.action != "root":
            alone *= _LATER_SHARE
        printed = _PRINTED if self.has_all_text else _PRINTED_IN_PART
        return alone + (printed - alone) * (self.support / (1 + self.is_off_kind)) ** 2


def pool(readings: Sequence[Reading]) -> tuple[Reading, float]:
    """The reading to return and its confidence. Ties go to the earlier, so to the plain answer."""
    if readings[0].answer.beliefs:
        return _pool_choices(readings)
    camps: list[list[Reading]] = []
    for reading in sorted(readings, key=lambda reading: -reading.reliability):
        if camp := next((c for c in camps if c[0].claim.agrees_with(reading.claim)), None):
            camp.append(reading)
        else:
            camps.append([reading])
    merits = list(map(_merit, camps))
    leader, *_ = camp = camps[merits.index(max(merits))]
    root = readings[0]
    is_same = root in camp and root.claim == leader.claim and not root.answer.is_loop
    return root if is_same else leader, max(merits) / (sum(merits) + _WRONG_ANSWERS)


def _merit(camp: Sequence[Reading]) -> float:
    strongest = {reading.action: reading for reading in reversed(camp)}  # two crops are one witness
    first, *others = sorted((_odds(r.reliability) for r in strongest.values()), reverse=True)
    merit = first * math.prod(max(1.0, odds) for odds in others)  # a weak ally does no harm
    # Two views of the whole that agree, as on a sum, outweigh a crop that shows one of its terms.
    wholes = [
        reading for reading in camp if reading.action != "zoom" and not reading.answer.is_loop
    ]
    is_confirmed = len(wholes) > 1 and any(reading.has_all_text for reading in wholes)
    return max(merit, _odds(_PRINTED)) if is_confirmed else merit


def _odds(reliability: float) -> float:
    return _WRONG_ANSWERS * reliability / (1 - reliability)


def _pool_choices(readings: Sequence[Reading]) -> tuple[Reading, float]:
    beliefs = [reading.answer.beliefs or {} for reading in readings]
    weights = [_WEIGHTS["read_text" if r.has_all_text else r.action] for r in readings]
    floors = [[_LEAST_OF_A_CROP if r.action == "zoom" else _LEAST_PROBABILITY] for r in readings]
    text, confidence = pool_beliefs(beliefs, weights, floors)
    leader = max(readings, key=lambda reading: (reading.answer.beliefs or {})[text])
    return leader._replace(answer=leader.answer._replace(text=text)), confidence
