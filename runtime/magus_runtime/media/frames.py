"""PyAV: finding the frame that is on show at a time, with no more decoding than that takes."""

from collections import deque
from collections.abc import Iterator

import av

from magus_runtime.media.container import decoded
from magus_runtime.media.files import MediaPath, unreadable
from magus_runtime.media.packets import VideoPackets, pts_of
from magus_runtime.media.timeline import Timeline


class FrameReader(VideoPackets):
    """Goes forwards only, and holds two frames."""

    def __init__(self, path: MediaPath, timeline: Timeline, damaged: list[int]) -> None:
        super().__init__(path, timeline)
        self._damaged = damaged
        self.pixel_aspect = float(self.container.video.sample_aspect_ratio or 1)
        self._frames: Iterator[av.VideoFrame] | None = None
        self._shown: av.VideoFrame | None = None
        self._coming: av.VideoFrame | None = None

    def at(self, time_s: float) -> av.VideoFrame:
        """The first frame also stands for the time before it, and the last for the time after."""
        pts = self.pts_at(time_s)
        index, keyframes = self.keyframe_before(pts), self._timeline.keyframes
        is_ahead = index > 0 and self._coming and keyframes[index].pts > pts_of(self._coming)
        if self._frames is None or is_ahead:
            self._start(index)
            if self._coming is None and index > 0:  # cut off within that keyframe
                self._start(index - 1)
        while self._frames and self._coming and (not self._shown or pts_of(self._coming) <= pts):
            self._shown, self._coming = self._coming, next(self._frames, None)
        if self._shown is None:
            raise unreadable(self._path, "its frames cannot be decoded; save or copy it again")
        return self._shown

    def _start(self, keyframe_index: int) -> None:
        self._frames = self._decode(self.starting_at(keyframe_index))
        self._shown, self._coming = None, next(self._frames, None)

    def _decode(self, packets: Iterator[av.Packet]) -> Iterator[av.VideoFrame]:
        """Where a file has no times of showing, the frames take their packets' times in turn."""
        is_timed = self.container.has_display_times
        stamps: deque[int] = deque(maxlen=1 if is_timed else None)

        def noted() -> Iterator[av.Packet]:
            for packet in packets:
                stamps.append(packet.pts or 0)
                yield packet

        pts = 0
        for frame in decoded(self.container.video, noted(), self._damaged):
            if not is_timed or frame.pts is None:
                frame.pts = pts = stamps.popleft() if stamps else pts
            yield frame
