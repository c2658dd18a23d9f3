"""Sound and video files. Each call opens the file anew, so threads share nothing to close."""

import math
import os
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from itertools import chain, dropwhile
from pathlib import Path
from typing import Literal

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from magus_runtime.media import files
from magus_runtime.media.clips import Cue, Frames, Samples, checked_rate, frames_from_stream
from magus_runtime.media.container import decoded, open_container
from magus_runtime.media.dali import DaliError, DaliReader
from magus_runtime.media.display import as_displayed, displayed_size
from magus_runtime.media.files import FELL_BACK, MediaPath, cut_off, unreadable
from magus_runtime.media.frames import FrameReader
from magus_runtime.media.mixing import blocks_of, mono_blocks
from magus_runtime.media.subtitles import cues_of
from magus_runtime.media.timed_text import LongCueError
from magus_runtime.media.timeline import Timeline, scan

_LEAD_IN_S = 1  # a decoder needs some packets before the one that is wanted
_USUAL_FRAMES_PER_S, _MAX_FRAMES_PER_S = 30, 61  # more is slow motion, or only the file's clock


class Recording:
    def __init__(self, path: MediaPath, timeline: Timeline) -> None:
        self._name, self._path, self._timeline = os.fspath(path), Path(path).absolute(), timeline
        self.duration_s, self.num_sound_tracks = timeline.duration_s, timeline.num_sound_tracks
        self.has_audio = self.num_sound_tracks > 0
        self.warnings = [cut_off(path, self.duration_s)] if timeline.is_cut_off else []

    @property
    def cues(self) -> list[Cue]:
        """Of its subtitle track, if it has one that is text."""
        with open_container(self._path) as container:
            try:
                track = container.subtitles
                return cues_of(container.packets(track), self._timeline.origin_s) if track else []
            except (av.FFmpegError, UnicodeError, LongCueError):
                self._warn("has a subtitle track that is damaged or not UTF-8; it was passed over")
                return []

    def waveform(self, sample_rate: int, max_s: float = math.inf) -> Samples:
        return self.track_waveform(0, checked_rate(sample_rate), max_s)

    def track_waveform(self, track: int, rate: int, max_s: float) -> Samples:
        samples = np.zeros(round(max(0, min(max_s, self.duration_s)) * rate), np.float32)
        filled = 0
        with closing(self.sound_blocks(rate, track)) as blocks:
            for block in blocks:
                count = min(len(block), len(samples) - filled)
                samples[filled : filled + count] = block[:count]
                if (filled := filled + count) == len(samples):
                    break
        return samples[:filled]

    def sound_blocks(self, rate_hz: int, track: int = 0) -> Generator[Samples, None, None]:
        """A few seconds at a time. The first track is the one that `waveform` gives."""
        if not self.has_audio:
            return
        damaged: list[int] = []
        try:
            with open_container(self._path) as container:
                stream = container.sound_tracks[track]
                frames = decoded(stream, container.packets(stream), damaged)
                yield from mono_blocks(frames, self._timeline.origin_s, rate_hz)
        finally:
            self._note(damaged)

    def stereo_blocks(self, start_s: float, rate_hz: int, track: int) -> Iterator[Samples]:
        """(samples, 2) from that time on. Packets are skipped, as a seek may land anywhere."""
        from_s = self._timeline.origin_s + start_s
        with open_container(self._path) as container:
            stream = container.sound_tracks[track]

            def is_early(packet: av.Packet) -> bool:
                end = (packet.pts or 0) + (packet.duration or 0)
                return end * (stream.time_base or 0) < from_s - _LEAD_IN_S

            packets = dropwhile(is_early, container.packets(stream))
            frames = decoded(stream, packets, [])
            if (first := next(frames, None)) is None:
                return
            first_s = from_s if first.time is None else first.time
            num_early = round((from_s - first_s) * rate_hz)
            if num_early < 0:
                first_s, num_early = from_s, 0
            for block in blocks_of(chain([first], frames), first_s, rate_hz, "stereo"):
                yield block[num_early:]
                num_early = max(0, num_early - len(block))

    def _note(self, damaged: list[int]) -> None:
        if damaged and not self._timeline.is_cut_off:
            self._warn("is damaged, so parts were skipped; save or copy it again")

    def _warn(self, predicate: str) -> None:
        self.warnings = list(dict.fromkeys([*self.warnings, f"{self._name!r} {predicate}"]))


class SoundFile(Recording):
    kind: Literal["audio"] = "audio"

    def __init__(self, path: MediaPath, timeline: Timeline) -> None:
        super().__init__(path, timeline)
        with open_container(path) as container:
            if not any(decoded(container.audio, container.packets(container.audio), [])):
                raise unreadable(path, "its sound cannot be decoded; save or copy it again")


class VideoFile(Recording):
    kind: Literal["video"] = "video"

    def __init__(self, path: MediaPath, timeline: Timeline, dali_device: str | None) -> None:
        super().__init__(path, timeline)
        with FrameReader(path, timeline, []) as reader:
            first = reader.at(0)
            self.width, self.height = displayed_size(first, reader.pixel_aspect)
            rate = float(reader.container.video.guessed_rate or 0)
        self.frames_per_s = rate if 0 < rate <= _MAX_FRAMES_PER_S else _USUAL_FRAMES_PER_S
        if self.width * self.height > files.MAX_FRAME_PIXELS:
            raise unreadable(path, files.FRAMES_TOO_LARGE)
        self._dali = DaliReader(self._path, timeline, first, dali_device) if dali_device else None

    @property
    def backend(self) -> str:
        return f"dali {self._dali.device}" if self._dali else "pyav cpu"

    def frames_at(self, times_s: Sequence[float], max_pixels: float = math.inf) -> Frames:
        return frames_from_stream(self, times_s, max_pixels)

    def stream(self, times_s: Sequence[float], width: int, height: int) -> Iterator[Frames]:
        num_done = 0
        if self._dali:
            try:
                for frame in self._dali.stream(times_s, width, height):
                    num_done += 1
                    yield frame
                return
            except DaliError as error:
                self._dali = None
                self._warn(f"{FELL_BACK}: {error}")
        scaler = VideoReformatter()
        damaged: list[int] = []
        with FrameReader(self._path, self._timeline, damaged) as reader:
            for time_s in times_s[num_done:]:
                frame = as_displayed(reader.at(time_s), width, height, scaler)
                self._note(damaged)
                yield frame


def open_recording(path: MediaPath, dali_device: str | None = None) -> SoundFile | VideoFile:
    with open_container(path) as container:
        timeline, has_video = scan(path, container), container.video is not None
        omissions = container.omissions()
    recording = VideoFile(path, timeline, dali_device) if has_video else SoundFile(path, timeline)
    recording.warnings += [f"{os.fspath(path)!r} {omission}" for omission in omissions]
    return recording
