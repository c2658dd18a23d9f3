"""A transcript as `magus transcript` prints it."""

import html
import json
from collections.abc import Sequence

from magus_runtime.media.clips import Cue, clock


def as_text(cues: Sequence[Cue]) -> str:
    return "".join(f"{clock(cue.start_s)}  {' '.join(cue.text.split())}\n" for cue in cues)


def as_json(cues: Sequence[Cue]) -> str:
    return json.dumps([cue._asdict() for cue in cues], indent=2, ensure_ascii=False) + "\n"


def as_srt(cues: Sequence[Cue]) -> str:
    blocks = (f"{number}\n{_times(cue, ',')}\n{cue.text}\n\n" for number, cue in enumerate(cues, 1))
    return "".join(blocks)


def as_vtt(cues: Sequence[Cue]) -> str:
    blocks = (f"\n{_times(cue, '.')}\n{html.escape(cue.text, quote=False)}\n" for cue in cues)
    return "WEBVTT\n" + "".join(blocks)


def _times(cue: Cue, decimal_mark: str) -> str:
    def stamp(time_s: float) -> str:
        seconds, ms = divmod(round(1000 * time_s), 1000)
        return (
            f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{decimal_mark}{ms:03}"
        )

    return f"{stamp(cue.start_s)} --> {stamp(cue.end_s)}"
