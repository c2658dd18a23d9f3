"""Videos made of coloured scenes, in the ways that cameras and recorders write them."""

from fractions import Fraction

import av
import numpy as np

COLOURS = {
    "red": (200, 40, 40),
    "green": (40, 180, 60),
    "blue": (40, 60, 200),
    "yellow": (220, 200, 40),
    "grey": (110, 110, 110),
    "pink": (230, 130, 200),
}
WIDTH, HEIGHT = 96, 64
_FAST = {
    "libx265": {"x265-params": "open-gop=0:log-level=none"},
    "libx264": {"preset": "veryfast"},
    "libvpx-vp9": {"deadline": "realtime", "cpu-used": "8"},
}


def picture(colour, size=(WIDTH, HEIGHT), step=0):
    """With a white top left corner, and along the bottom a dark block that moves with `step`."""
    width, height = size
    pixels = np.full((height, width, 3), COLOURS[colour], np.uint8)
    pixels[: height // 4, : width // 4] = 255
    left = step % (width - 8)
    pixels[-height // 8 :, left : left + 8] = 0
    return pixels


def colour_of(pixels):
    middle = np.asarray(pixels[len(pixels) // 2, pixels.shape[1] // 2], int)
    return min(COLOURS, key=lambda name: np.abs(middle - COLOURS[name]).sum())


def scenes(*parts, rate_hz=5, is_moving=True, size=(WIDTH, HEIGHT)):
    """(time_s, pixels) for each frame of (colour, seconds) parts."""
    colours = [colour for colour, length_s in parts for _ in range(round(length_s * rate_hz))]
    return [(i / rate_hz, picture(c, size, i * is_moving)) for i, c in enumerate(colours)]


def write(
    path,
    frames,
    codec="libx264",
    *,
    pix_fmt="yuv420p",
    gop=10,
    start_s=0,
    rotation=0,
    is_bt709=False,
    is_full_range=False,
    sound=None,
    configure=lambda stream: None,
    **muxing,
):
    """`frames` are (time_s, pixels), and `sound` is samples at 16 kHz."""
    rate = Fraction(1 / (frames[-1][0] - frames[-2][0])).limit_denominator(1001)
    with av.open(str(path), "w", options=muxing) as container:
        stream = container.add_stream(codec, rate, _FAST.get(codec, {}) | {"g": str(gop)})
        stream.height, stream.width = frames[0][1].shape[:2]
        stream.pix_fmt = pix_fmt
        context = stream.codec_context
        context.time_base = (
            1 / rate if codec == "mpeg4" or ".h26" in str(path) else Fraction(1, 1000)
        )
        context.colorspace, context.color_range = 1 if is_bt709 else 6, 1 + is_full_range
        if rotation:
            stream.set_display_rotation(rotation)
        configure(stream)
        if sound is not None:
            track = container.add_stream("aac", 16_000, layout="mono")
            samples = av.AudioFrame.from_ndarray(np.float32(sound)[None], "fltp", "mono")
            samples.sample_rate, samples.pts = 16_000, 0
            container.mux([*track.encode(samples), *track.encode(None)])
        for time_s, pixels in frames:
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24").reformat(
                format=pix_fmt,
                dst_colorspace="ITU709" if is_bt709 else "ITU601",
                dst_color_range=1 + is_full_range,
            )
            frame.time_base = context.time_base
            frame.pts = round((start_s + time_s) / context.time_base)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def with_subtitle_track(video, subtitles, out):
    with av.open(video) as seen, av.open(subtitles) as said, av.open(out, "w") as container:
        sources = [
            (file, container.add_stream_from_template(file.streams[0])) for file in (seen, said)
        ]
        for file, stream in sources:
            for packet in (packet for packet in file.demux(file.streams[0]) if packet.size):
                packet.stream = stream
                container.mux(packet)
    return out


def srt(*cues):
    def stamp(time_s):
        return f"{int(time_s // 3600):02}:{int(time_s // 60 % 60):02}:{time_s % 60:06.3f}"

    blocks = (
        f"{n}\n{stamp(a)} --> {stamp(b)}\n".replace(".", ",") + text
        for n, (a, b, text) in enumerate(cues, 1)
    )
    return "\n\n".join(blocks) + "\n"


def with_sound_tracks(path, *tracks):
    """Each is samples at 16 kHz and a language."""
    with av.open(str(path), "w") as container:
        streams = [container.add_stream("flac", 16_000, layout="mono") for _ in tracks]
        for stream, (_, language) in zip(streams, tracks, strict=True):
            stream.metadata["language"] = language
        for stream, (sound, _) in zip(streams, tracks, strict=True):
            frame = av.AudioFrame.from_ndarray(np.float32(sound)[None], "fltp", "mono")
            frame.sample_rate, frame.pts = 16_000, 0
            container.mux([*stream.encode(frame), *stream.encode(None)])
    return path
