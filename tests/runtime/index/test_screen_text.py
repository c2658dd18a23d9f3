"""Which frames of a video are read. The recogniser is told what each has."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from magus_runtime.index import screen_text
from magus_runtime.media.layout import Box, TextLine

FONT, NOISE = ImageFont.load_default(28), np.random.default_rng(0)
PHOTO = Image.fromarray(NOISE.integers(0, 120, (18, 32, 3), np.uint8)).resize((640, 360))
OWLS, BATS = "Owls hunt in the dark", "Why bats sleep all winter"


def frame(text, ground=None, pointer_x=None):
    image = ground.copy() if ground else Image.new("RGB", (640, 360), "navy")
    ImageDraw.Draw(image).text((40, 40), text, "white", FONT)
    if pointer_x is not None:
        corners = [(pointer_x, 200), (pointer_x, 220), (pointer_x + 14, 214)]
        ImageDraw.Draw(image).polygon(corners, "white")
    return np.array(image)


def scan(*seconds):
    """Each is a frame and its text. Gives the screens, and how many frames were read."""
    read_s = []

    def read(time_s):
        read_s.append(time_s)
        return [TextLine(seconds[int(time_s)][1], Box(0.06, 0.1, 0.7, 0.22))]

    return screen_text.screens((pixels for pixels, _ in seconds), len(seconds), read), len(read_s)


def spans(screens):
    return [(screen.start_s, screen.end_s, screen.text) for screen in screens]


def test_print_is_read_once_whatever_a_pointer_does():
    texts = [OWLS] * 8 + [BATS] * 5 + [""] * 4
    found, num_reads = scan(*((frame(t, pointer_x=n // 2 * 70), t) for n, t in enumerate(texts)))
    assert (spans(found), num_reads) == ([(0, 8, OWLS), (8, 13, BATS)], 2)


@pytest.mark.parametrize("share", [0.3, 0.5, 0.8])
def test_a_fade_is_not_what_is_read(share):
    mixed = ((1 - share) * frame(OWLS) + share * frame(BATS)).astype(np.uint8)
    found, _ = scan(*[(frame(OWLS), OWLS)] * 4, (mixed, "garbled"), *[(frame(BATS), BATS)] * 4)
    assert [screen.text for screen in found] == [OWLS, BATS]
    assert found[1].start_s in (4, 5)


def test_a_still_photo_is_a_slides_ground_and_a_moving_one_is_not():
    (still,), _ = scan(*[(frame(OWLS, PHOTO), OWLS)] * 4)
    turns = [0, 0, 1, 2, 3, 4]  # a camera may rest at first
    (filmed,), _ = scan(*((frame(OWLS, PHOTO.rotate(180 * n)), OWLS) for n in turns))
    assert (still.is_plain, filmed.is_plain) == (True, False)


def test_print_that_keeps_changing_is_read_at_a_bounded_rate(monkeypatch):
    monkeypatch.setattr(screen_text, "_BURST_READS", 3)
    both = [(frame(text), text) for text in (OWLS, OWLS, BATS, BATS)]
    _, num_reads = scan(*both * 10)
    assert 3 < num_reads <= 3 + 40 / 10
