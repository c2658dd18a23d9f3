"""PDF, through PDFium, which runs no script and opens no other file."""

import math
import re
import threading
import unicodedata
from collections.abc import Iterator
from contextlib import closing, contextmanager

import pypdfium2 as pdfium
import pypdfium2.raw as raw

from magus_runtime.media.document import Document
from magus_runtime.media.files import MediaPath, open_file, unreadable
from magus_runtime.media.layout import Box, TextLine, in_reading_order
from magus_runtime.media.picture import Picture

_PAGE_PIXELS = 4e6  # about 200 dots to the inch on A4
_MIN_SIDE_PX, _MAX_PIXELS = 1200, 40e6  # for a very long page
_MAX_CHARS = 100_000  # of a page's text layer; past that, its pixels are read
# A scan may carry a stamp or a page number as text, so some text proves nothing.
_MIN_CHARS, _MIN_CHARS_ON_SCAN, _SCAN_SHARE = 20, 400, 0.15
_FIGURE_SHARE, _WHOLE_SCAN_SHARE = 0.04, 0.85  # more than a logo; a layer over a scan has all
_MAX_GARBLED_SHARE = 0.1  # a font may lack the map from its glyphs to characters
_UNITS = 10_000  # PDFium places points on a grid of whole numbers
_HYPHENS = "\x02\ufffe"  # PDFium's, for one that ends a line
_LINE = re.compile(rf"\S(?:[^\r\n{_HYPHENS}]*[^\s{_HYPHENS}])?[{_HYPHENS}]?")
_LIGATURE = re.compile("[\ufb00-\ufb06]")

_lock = threading.Lock()  # PDFium is not thread-safe, even between documents


class Pdf(Document):
    def __init__(self, path: MediaPath) -> None:
        with _opened(path) as pdf:
            super().__init__(path, len(pdf))
        with open_file(path) as file:
            file.seek(max(0, file.seek(0, 2) - 2**16))
            if b"%%EOF" not in file.read():
                self.warnings.append("the PDF is cut off, so pages may be missing; copy it again")

    def text_layer(self, number: int) -> list[TextLine] | None:
        with self._page(number) as page, closing(page.get_textpage()) as text:
            if not _MIN_CHARS <= (num_chars := text.count_chars()) <= _MAX_CHARS:
                return None
            if num_chars < _MIN_CHARS_ON_SCAN and _share_of_images(page) > _SCAN_SHARE:
                return None
            codes = (raw.FPDFText_GetUnicode(text, index) for index in range(num_chars))
            chars = "".join(chr(code) if 0 < code <= 0x10FFFF else "\ufffd" for code in codes)
            if sum(map(_is_garbled, chars)) > _MAX_GARBLED_SHARE * num_chars:
                return None
            pieces = [
                TextLine(_plain(line[0]), _box(page, text, line.start(), line.end() - 1))
                for line in _LINE.finditer(chars)
            ]
        pieces = [piece for piece in pieces if piece.box.width and piece.box.height]  # not cropped
        is_sideways = sum(box.height - box.width for _, box in pieces) > 0
        return (pieces if is_sideways else in_reading_order(pieces)) or None

    def has_figures(self, number: int) -> bool:
        with self._page(number) as page:
            return _FIGURE_SHARE < _share_of_images(page) < _WHOLE_SCAN_SHARE

    def _render(self, number: int) -> Picture:
        with self._page(number) as page:
            area = math.prod(size := page.get_size())
            scale = max(math.sqrt(_PAGE_PIXELS / area), _MIN_SIDE_PX / min(size))
            scale = min(scale, math.sqrt(_MAX_PIXELS / area), _MAX_PIXELS / 64 / max(size))
            with closing(page.render(scale)) as bitmap:
                return Picture(bitmap.to_pil().convert("RGB"))

    @contextmanager
    def _page(self, number: int) -> Iterator[pdfium.PdfPage]:
        with _opened(self._location, f"page {number} of the PDF") as pdf:
            if pdf.init_forms():  # what was filled in becomes part of the page's text
                with closing(pdf[number - 1]) as page:
                    page.flatten()
            with closing(pdf[number - 1]) as page:
                yield page


@contextmanager
def _opened(path: MediaPath, what: str = "the PDF") -> Iterator[pdfium.PdfDocument]:
    with open_file(path) as file, _lock:
        try:
            with closing(pdfium.PdfDocument(file)) as pdf:
                yield pdf
        except pdfium.PdfiumError as error:
            cause = f"{what} is damaged; save or copy it again"
            if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
                cause = "the PDF is encrypted; save a copy without its password"
            raise unreadable(path, cause) from error


def _share_of_images(page: pdfium.PdfPage) -> float:
    bounds = (image.get_bounds() for image in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]))
    area = sum((right - left) * (top - bottom) for left, bottom, right, top in bounds)
    return area / math.prod(page.get_size())


def _box(page: pdfium.PdfPage, text: pdfium.PdfTextPage, first: int, last: int) -> Box:
    """On the page as it is shown, so cropped and turned."""
    place = pdfium.PdfPosConv(page, (0, 0, _UNITS, _UNITS, 0)).to_bitmap
    edges = [text.get_charbox(index, loose=True) for index in (first, last)]
    points = [place(*point) for box in edges for point in (box[:2], box[2:])]
    return Box.around(Box(*(x / _UNITS, y / _UNITS) * 2) for x, y in points).padded()


def _is_garbled(char: str) -> bool:
    is_odd = char == "\ufffd" or unicodedata.category(char) in ("Cc", "Co", "Cn")
    return is_odd and char not in f"\r\n\t{_HYPHENS}"


def _plain(line: str) -> str:
    line = line.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    line = _LIGATURE.sub(lambda match: unicodedata.normalize("NFKC", match[0]), line)
    return " ".join(re.sub(f"[{_HYPHENS}]", "-", line).replace("\0", "").split())
