"""Live and automatic captions roll: a line stays on screen, so it is in several cues."""

from itertools import pairwise

from magus_runtime.media.clips import Cue

_TOUCH_S = 0.5
_FLASH_S = 0.05  # a cue this short only holds the screen while the lines move up
_MIN_ROLLING_SHARE = 0.25  # of the cues; in any other file, a repeat was really said


def unrolled(cues: list[Cue]) -> list[Cue]:
    """Each word once, at its first showing. Captions that do not roll are left alone."""
    news = [_new_text(shown, cue) for shown, cue in pairwise(cues)]
    num_rolling = sum(
        new != cue.text and (bool(new) or cue.end_s - cue.start_s <= _FLASH_S)
        for new, cue in zip(news, cues[1:], strict=True)
    )
    if num_rolling < max(2, _MIN_ROLLING_SHARE * len(cues)):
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
    if not shown.start_s < cue.start_s < shown.end_s + _TOUCH_S:
        return cue.text
    lines = shown.text.split("\n")[-4:]
    carried = ["\n".join(lines[first:]) for first in range(len(lines))]
    if cue.end_s - cue.start_s <= _FLASH_S and cue.text in carried:
        return ""
    for old in carried:
        if cue.text.startswith((f"{old}\n", f"{old} ")):  # a line may grow word by word
            return cue.text[len(old) + 1 :]
    return "" if cue.text in carried else cue.text
