"""Finding and recognising print, on drawn pages."""

import numpy as np
import pytest
from PIL import Image

from magus_runtime.auxiliary.ocr import TextRecognizer
from magus_runtime.media import Picture
from magus_runtime.media.layout import Box, grid, strips
from magus_runtime.multimodal.fine_print import has_fine_print, is_squeezed
from tests.helpers import printed


@pytest.fixture(scope="module")
def read():
    recognizer = TextRecognizer()
    return lambda image: recognizer.recognize(Picture(image))


@pytest.mark.parametrize("degrees", [0, 3, 90, 180, 270])
def test_a_page_is_read_however_it_lies_and_each_box_has_its_ink(read, degrees):
    def turned(lines):
        return printed.page(lines, (700, 560)).rotate(degrees, expand=True, fillcolor="white")

    lines = read(image := turned(["Ferry ticket to Skye", "Adult fare\t17.40", "Bicycle\t3.25"]))
    assert [line.text for line in lines] == [
        "Ferry ticket to Skye",
        "Adult fare 17.40",
        "Bicycle 3.25",
    ]
    ink = turned(["", "", "Bicycle\t3.25"]).point(lambda value: 255 * (value < 128)).getbbox()
    assert lines[2].box == pytest.approx(np.array(ink) / (image.size * 2), abs=0.03)


def test_columns_of_prose_are_read_one_after_the_other(read):
    left = [f"the western column has line {n} here" for n in range(7)]
    right = [f"the eastern column has line {n} here" for n in range(7)]
    image = printed.page(list(map("\t".join, zip(left, right, strict=True))), (1000, 500), 22)
    assert [line.text for line in read(image)] == left + right


def test_a_tall_picture_has_each_line_once(read):
    lines = [f"Stop number {n}" for n in range(100, 140)]
    assert [line.text for line in read(printed.page(lines, (400, 2100), 24))] == lines


def test_print_counts_only_if_it_is_scaled_down_and_texture_never():
    page = Picture(printed.page())
    noise = np.random.default_rng(0).integers(0, 256, (400, 300, 3), np.uint8)
    assert (has_fine_print(page, 2), has_fine_print(page, 1)) == (True, False)
    assert not has_fine_print(Picture(Image.fromarray(noise).resize((900, 1200))), 2)


@pytest.mark.parametrize("size", [(1, 1), (1, 5000), (5000, 2)])
def test_odd_sizes_have_no_print(read, size):
    image = Image.new("RGB", size)
    assert (has_fine_print(Picture(image), 10), read(image)) == (False, [])
    assert is_squeezed(Picture(image), 10) == (size != (1, 1))


def test_parts_cover_the_page():
    for parts in (grid(2, 3, 0.2), strips(100, 1234, 3, 0.1), strips(50, 40, 3, 0.1)):
        assert Box.around(parts) == pytest.approx(Box())
    assert all(box.height * 1234 <= 300 for box in strips(100, 1234, 3, 0.1))


def test_small_print_on_a_large_page_loses_no_line(read):
    lines = [
        f"Clause {n} says that the keys are returned by noon on the last day" for n in range(6)
    ]
    assert [line.text for line in read(printed.page(lines, (1100, 2500), 14))] == lines
