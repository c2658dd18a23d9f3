"""Cues as the text of a subtitle file."""

import html
from collections.abc import Iterable

from magus_runtime.media.clips import Cue


def as_srt(cues: Iterable[Cue]) -> str:
    blocks = (f"{number}\n{_times(cue, ',')}\n{cue.text}\n\n" for number, cue in enumerate(cues, 1))
    return "".join(blocks)


def as_vtt(cues: Iterable[Cue]) -> str:
    blocks = (f"\n{_times(cue, '.')}\n{html.escape(cue.text, quote=False)}\n" for cue in cues)
    return "WEBVTT\n" + "".join(blocks)


def _times(cue: Cue, mark: str) -> str:
    def stamp(time_s: float) -> str:
        seconds, ms = divmod(round(1000 * time_s), 1000)
        return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{mark}{ms:03}"

    return f"{stamp(cue.start_s)} --> {stamp(cue.end_s)}"
