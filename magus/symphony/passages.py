"""A transcript as passages."""

from collections.abc import Iterable, Iterator
from textwrap import wrap

from magus_runtime.clips import Cue


def passages(cues: Iterable[Cue], max_bytes: int, pause_s: float) -> list[Cue]:
    """Runs of cues, on one line each. In bytes, because those bound the tokens in any script."""
    found: list[Cue] = []
    for cue in _new_lines(cues):
        for text in wrap(cue.text, max_bytes if cue.text.isascii() else max_bytes // 4):
            if found and cue.start_s - found[-1].end_s <= pause_s:
                start_s, end_s, before = found[-1]
                if len(f"{before} {text}".encode()) <= max_bytes:
                    found[-1] = Cue(start_s, max(end_s, cue.end_s), f"{before} {text}")
                    continue
            found.append(cue._replace(text=text))
    return found


def spoken_during(cues: Iterable[Cue], start_s: float, end_s: float) -> str:
    during = (cue for cue in cues if cue.start_s < end_s and cue.end_s > start_s)
    return " ".join(cue.text for cue in _new_lines(during))


def _new_lines(cues: Iterable[Cue]) -> Iterator[Cue]:
    """Rolling captions show each line again above the next."""
    shown: Cue | None = None
    for cue in cues:
        old = shown.text.splitlines() if shown and cue.start_s - shown.end_s < 0.5 else []
        if text := " ".join(line for line in cue.text.splitlines() if line not in old):
            yield cue._replace(text=text)
        shown = cue
