"""When a recording starts and ends, and where its keyframes are.

Headers leave these out or state them wrongly, so they come from one pass over the packets, which
decodes nothing.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from magus_runtime.media import files
from magus_runtime.media.container import Container
from magus_runtime.media.files import MediaPath, unreadable

_LENGTH_SLACK_S = 0.5  # headers and packets differ by a codec's padding


class Keyframe(NamedTuple):
    pts: int
    dts: int


@dataclass(frozen=True)
class Timeline:
    origin_s: float  # the file's clock at the first thing that plays
    duration_s: float
    keyframes: list[Keyframe]
    num_sound_tracks: int  # that are heard
    can_seek: bool
    is_cut_off: bool


def scan(path: MediaPath, container: Container) -> Timeline:
    video, sound_tracks = container.video, container.sound_tracks
    tick_s = {s.index: float(s.time_base or 0) for s in container.source.streams}
    playing = {stream.index for stream in (video, *sound_tracks) if stream}
    frame_s = 1 / float(video.guessed_rate or 25) if video else 0.0
    start_s, end_s, any_end_s = math.inf, -math.inf, 0.0
    keyframes: list[Keyframe] = []
    has_audio = ends_damaged = False

    for packet in container.packets():
        index, pts = packet.stream.index, packet.pts or 0
        is_video = packet.stream is video
        from_s = pts * tick_s[index]
        to_s = from_s + ((packet.duration or 0) * tick_s[index] or frame_s * is_video)
        any_end_s, ends_damaged = max(any_end_s, to_s), packet.is_corrupt
        if is_video and packet.is_keyframe and (not keyframes or pts > keyframes[-1].pts):
            keyframes.append(Keyframe(pts, packet.dts or 0))
        if index in playing and not packet.is_discard:  # an edit list hides those
            start_s, end_s = min(start_s, from_s), max(end_s, to_s)
            has_audio |= not is_video
            if end_s - start_s > files.MAX_DURATION_S:
                raise unreadable(path, files.TOO_LONG)
    if not end_s > start_s:
        raise unreadable(path, "it ends before anything plays; save or copy it again")

    lacks_time = container.stated_duration_s > any_end_s - min(start_s, 0) + _LENGTH_SLACK_S
    is_cut_off = lacks_time or (ends_damaged and not container.is_bare) or container.lacks_bytes
    can_seek = not (container.has_clock_reset or container.is_bare)
    return Timeline(
        start_s, end_s - start_s, keyframes, len(sound_tracks) * has_audio, can_seek, is_cut_off
    )
