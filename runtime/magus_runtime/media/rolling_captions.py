"""Live and automatic captions roll: a line stays on screen, so it is in several cues."""

import re
from itertools import pairwise

from magus_runtime.media.clips import Cue

_TOUCH_S, _PAUSE_S = 0.5, 5  # the gap after a line that grows, and after one that moves up
_MAX_CHARS_PER_S = 25  # of speech; a faster repeat only moves a highlight to the next word
_UNSPACED = re.compile(r"[\u0e00-\u0eff\u3000-\u9fff]")  # Thai, Lao, Chinese and Japanese
_FLASH_S = 0.05  # a cue this short only holds the screen while the lines move up
_MIN_ROLLING_SHARE = 0.25  # of the cues; in any other file, a repeat was really said


def unrolled(cues: list[Cue]) -> list[Cue]:
    """Each word once, at its first showing. Captions that do not roll are left alone."""
    news = [_new_text(shown, cue) for shown, cue in pairwise(cues)]
    num_rolling = sum(
        new != cue.text
        and (
            bool(new) or cue.end_s - cue.start_s <= max(_FLASH_S, len(cue.text) / _MAX_CHARS_PER_S)
        )
        for new, cue in zip(news, cues[1:], strict=True)
    )
    if num_rolling < max(2 + (len(cues) > 3), _MIN_ROLLING_SHARE * len(cues)):
        return cues
    kept = cues[:1]
    for new, cue in zip(news, cues[1:], strict=True):
        if new:
            kept.append(cue._replace(text=new))
        else:
            kept[-1] = kept[-1]._replace(end_s=max(kept[-1].end_s, cue.end_s))
    return kept


def _new_text(shown: Cue, cue: Cue) -> str:
    """Without the last lines of the cue before, if it opens with them."""
    if cue.start_s <= shown.start_s or (gap_s := cue.start_s - shown.end_s) >= _PAUSE_S:
        return cue.text
    lines, is_touching = shown.text.split("\n")[-4:], gap_s < _TOUCH_S
    carried = ["\n".join(lines[first:]) for first in range(len(lines))]
    if is_touching and cue.end_s - cue.start_s <= _FLASH_S and cue.text in carried:
        return ""
    for old in carried:
        rest = cue.text[len(old) :] if cue.text.startswith(old) else ""
        has_grown = is_touching and (rest.startswith(" ") or _UNSPACED.match(rest))
        if rest.startswith("\n") or has_grown:
            return rest.lstrip()
    return "" if is_touching and cue.text in carried else cue.text
