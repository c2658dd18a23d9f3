"""Where slides, topics, pictures and silences begin."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from magus.pipeline import silences
from magus.pipeline.picture_changes import picture_changes
from magus.pipeline.slides import slides_of
from magus.pipeline.topics import topic_starts
from magus_runtime.index.frame_index import FrameIndex
from magus_runtime.index.screen_text import Screen
from magus_runtime.media.clips import Cue
from magus_runtime.media.layout import Box, TextLine


def slides(*shown, banner="", is_plain=True):
    """Each is its length in seconds, its heading and its other lines."""
    screens, start_s = [], 0
    for length_s, heading, *others in shown:
        lines = [TextLine(banner, Box(0, 0, 1, 0.09))] * bool(banner)
        lines.append(TextLine(heading, Box(0.1, 0.15, 0.9, 0.25)))
        for row, text in enumerate(others):
            lines.append(TextLine(text, Box(0.1, 0.35 + row / 10, 0.9, 0.4 + row / 10)))
        screens.append(Screen(start_s, start_s + length_s, lines, start_s + 1, is_plain))
        start_s += length_s
    return [(slide.start_s, slide.number, slide.heading) for slide in slides_of(screens)]


def test_the_steps_of_a_build_are_one_slide_and_a_slide_shown_again_keeps_its_number():
    tides, storms = (5, "Spring tides", "Twice a month"), (5, "Storms", "Mostly in autumn")
    misread = 5, "Spring tldes", "Twice a month"
    whole = (*tides, "Highest in March")
    assert slides(tides, misread, whole, storms, whole) == [
        (0, 1, "Spring tides"),
        (15, 2, "Storms"),
        (20, 1, "Spring tides"),
    ]


@pytest.mark.parametrize(
    "headings", [("Installation step 1", "Installation step 2"), ("Budget plan A", "Budget plan B")]
)
def test_headings_that_differ_in_a_label_are_two(headings):
    found = slides(*((9, heading, "The same words") for heading in headings))
    assert [heading for *_, heading in found] == list(headings)


def test_a_banner_is_no_heading_and_a_fade_is_no_slide():
    found = slides((9, "Knots"), (1, "KnSoatisls"), (9, "Sails"), (9, "Masts"), banner="Sea School")
    assert found == [(0, 1, "Knots"), (10, 2, "Sails"), (19, 3, "Masts")]


def test_a_sign_in_the_street_is_no_slide_and_a_filmed_screen_is():
    assert slides((9, "No parking"), is_plain=False) == []
    filmed = 9, "Parking rules", "Leave room for the buses", "Pay before you leave"
    assert slides(filmed, is_plain=False) == [(0, 1, "Parking rules")]


@pytest.mark.parametrize(("left", "count"), [(0.02, 1), (0.85, 0)])
def test_a_word_at_the_top_left_is_a_heading_and_at_the_right_a_logo(left, count):
    word = TextLine("Results", Box(left, 0.03, left + 0.13, 0.1))
    assert len(slides_of([Screen(0, 60, [word], 1, is_plain=True)])) == count


def talk(lengths, words, seed=0):
    """Sentences of 4 s. Half of their words are common to all topics."""
    rng, topics = np.random.default_rng(seed), np.repeat(range(len(lengths)), lengths)
    ranks = 1 / np.arange(1, 61)

    def sentence(topic):
        drawn = rng.choice(60, 10, p=ranks / ranks.sum())
        return " ".join(words(n + 60 * (topic + 1) * rng.integers(2)) for n in drawn) + "."

    return [Cue(4 * n, 4 * n + 4, sentence(topic)) for n, topic in enumerate(topics)]


@pytest.mark.parametrize("words", ["w{}".format, lambda n: chr(0x4E00 + n)])
def test_a_topic_starts_where_the_words_change(words):
    assert topic_starts(talk([30, 80, 20], words)) == [120, 440]
    assert topic_starts(talk([130], words)) == []


def test_a_transcript_without_words_has_one_topic():
    assert topic_starts([]) == topic_starts([Cue(0, 1, "..."), Cue(5, 6, "the")]) == []


def changes_s(*shots):
    """Each is its length in seconds and its picture's vector."""
    lengths_s, vectors = zip(*shots, strict=True)
    times_s = np.arange(0.0, sum(lengths_s), 2)
    cuts_s = np.where(np.isin(times_s, np.cumsum([0, *lengths_s])), times_s, np.nan)
    rows = F.normalize(torch.tensor(np.repeat(vectors, np.array(lengths_s) // 2, 0)).float())
    index = FrameIndex(sum(lengths_s), 2, times_s, cuts_s, rows.half(), [])
    return [change.time_s for change in picture_changes(index, 0, index.duration_s, 2.5)]


def test_another_shot_of_a_scene_is_a_change_only_if_both_are_long():
    street, its_corner, kitchen = (1, 0, 0), (0.85, 0.53, 0), (0, 0, 1)
    assert changes_s((6, street), (6, its_corner), (10, kitchen)) == [12]
    assert changes_s((30, street), (30, its_corner), (10, kitchen)) == [30, 60]


def test_cutting_between_two_speakers_is_no_change():
    host, guest, street = np.eye(3)
    found = changes_s((20, street), *[(10, host), (10, guest)] * 4)
    assert found == [20, 30, 90]  # the first and the last cut could be those of an inset
    assert changes_s(*[(40, host), (40, street)] * 2) == [40, 80, 120]


@pytest.mark.parametrize("gain", [1, 0.01])
def test_silences_are_found_at_any_loudness_and_however_the_blocks_are_cut(gain):
    levels = np.repeat([0, 1, 0.002, 1, 0, 1, 0], [2, 9, 2, 5, 1, 5, 3]).repeat(silences.RATE_HZ)
    sound = np.float32(gain * levels * np.sin(np.arange(len(levels))))
    for num_blocks in 1, 1000:
        assert silences.silences(np.array_split(sound, num_blocks)) == [pytest.approx((11, 13))]
    assert silences.silences([0 * sound]) == silences.silences([]) == []
