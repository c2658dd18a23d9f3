"""Decoding through DALI, on a GPU's video engine.

DALI knows frames by number, ignores rotation, takes all colour for BT.601, and wants a whole file
in memory. So it gets small files of a few keyframes each, cut from the packets that PyAV would
decode, and times, rotation and colour stay ours. It never sees a path.
"""

import io
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import groupby, islice
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from magus_engines.errors import first_line
from magus_runtime.media import display
from magus_runtime.media.clips import Frames
from magus_runtime.media.files import MediaPath
from magus_runtime.media.packets import VideoPackets, pts_of
from magus_runtime.media.timeline import Timeline

_CODECS = ("h264", "hevc", "av1", "vp9")  # in these a packet is one shown frame
_RUN_S = 10  # keyframes that are closer share a call, since each call starts a decoder
_MAX_RUN_BYTES = 256 * 2**20
_MAX_CALL_PIXELS = 2**27  # 384 MiB on the device, before the resize
_CHECK_PX, _MAX_CHECK_LEVELS = 32, 6  # the mean difference from PyAV's first frame, of 255


class DaliError(Exception):
    """Why DALI cannot give this video's frames as PyAV does."""


class DaliReader:
    def __init__(
        self, path: MediaPath, timeline: Timeline, first: av.VideoFrame, device: str
    ) -> None:
        """`first` is PyAV's first frame. `device` is as torch writes it."""
        self._path, self._timeline, self._first, self.device = path, timeline, first, device
        self._orientation = display.orientation(first)

    def stream(self, times_s: Iterable[float], width: int, height: int) -> Iterator[Frames]:
        """Raises `DaliError`, maybe after some frames."""
        with VideoPackets(self._path, self._timeline) as packets:
            self._require_support(packets)
            try:
                pipeline = _pipeline(self.device)
                (probe,) = self._decode(pipeline, packets, [0], _CHECK_PX, _CHECK_PX)
                wanted = display.as_displayed(self._first, _CHECK_PX, _CHECK_PX, VideoReformatter())
                if np.abs(probe - wanted.astype(int)).mean() > _MAX_CHECK_LEVELS:
                    raise DaliError("its first frame differs from PyAV's")
                yield from self._decode(pipeline, packets, times_s, width, height)
            except (ImportError, RuntimeError, ValueError, av.FFmpegError) as error:
                cause = str(error).rpartition("encountered:")[2].strip()  # after DALI's traceback
                raise DaliError(first_line(Exception(cause))) from error

    def _require_support(self, packets: VideoPackets) -> None:
        first, codec = self._first, packets.container.video.codec_context.codec.canonical_name
        if codec not in _CODECS:
            raise DaliError(f"the codec is {codec}")
        if first.format.name not in ("yuv420p", "yuvj420p") or display.needs_mapping(first):
            raise DaliError("it is not 8-bit 4:2:0 in standard colour")
        if first.interlaced_frame:
            raise DaliError("it is interlaced")
        if not packets.container.has_display_times or not self._timeline.keyframes:
            raise DaliError("the file does not mark its frames")

    def _decode(
        self,
        pipeline: Any,
        packets: VideoPackets,
        times_s: Iterable[float],
        width: int,
        height: int,
    ) -> Iterator[Frames]:
        first, runs = self._first, self._run_starts(packets.tick_s)
        size = np.array((width, height) if self._orientation[0] else (height, width), np.float32)
        frames_per_call = max(1, _MAX_CALL_PIXELS // (first.width * first.height))

        def run_of(pts: float) -> int:
            return bisect_right(runs, packets.keyframe_before(pts))

        wanted = (max(packets.pts_at(time_s), pts_of(first)) for time_s in times_s)
        for run, stamps in groupby(wanted, run_of):
            file, shown = self._cut(packets, *runs[run - 1 : run + 1])
            while indices := [
                bisect_right(shown, pts) - 1 for pts in islice(stamps, frames_per_call)
            ]:
                (frames,) = pipeline.run(
                    file=[file], frames=[np.array(indices, np.int32)], size=[size]
                )
                for pixels in np.array(frames.as_cpu()[0]):
                    yield display.upright(display.from_bt601(pixels, first), self._orientation)

    def _run_starts(self, tick_s: float) -> list[int]:
        starts, keyframes = [0], self._timeline.keyframes
        for index, keyframe in enumerate(keyframes):
            if (keyframe.pts - keyframes[starts[-1]].pts) * tick_s >= _RUN_S:
                starts.append(index)
        return starts

    def _cut(
        self, packets: VideoPackets, start: int, stop: int | None = None
    ) -> tuple[NDArray[np.uint8], list[int]]:
        """A file of the frames between two keyframes, and the `pts` of each as it is shown.

        The second keyframe is in it, because frames that are shown before it may be built on it.
        """
        keyframes, file, shown = self._timeline.keyframes, io.BytesIO(), []
        source = packets.starting_at(start)
        with av.open(file, "w", format="matroska") as output:
            stream = output.add_stream_from_template(packets.container.video, opaque=True)
            for packet in source:
                if stop is not None and pts_of(packet) > keyframes[stop].pts:
                    break
                if pts_of(packet) < keyframes[start].pts:
                    continue
                shown.append(pts_of(packet))
                packet.pts, packet.stream = shown[-1] - min(keyframes[start]), stream
                packet.dts = (packet.dts or 0) - min(keyframes[start])
                output.mux(packet)
                if file.tell() > _MAX_RUN_BYTES:
                    raise DaliError("its keyframes are too far apart")
        return np.frombuffer(file.getbuffer(), np.uint8), sorted(shown)


def _pipeline(device: str) -> Any:
    from nvidia.dali import Pipeline, fn, types

    kind, _, index = device.partition(":")
    backend, device_id = ("mixed", int(index or 0)) if kind == "cuda" else ("cpu", None)
    with Pipeline(1, num_threads=2, device_id=device_id, prefetch_queue_depth=1) as pipeline:
        file, frames, size = (fn.external_source(name=name) for name in ("file", "frames", "size"))
        # With any other padding, a frame that is missing comes back black.
        video = fn.decoders.video(file, frames=frames, pad_mode="none", device=backend)
        pipeline.set_outputs(fn.resize(video, size=size, interp_type=types.INTERP_CUBIC))
    return pipeline
