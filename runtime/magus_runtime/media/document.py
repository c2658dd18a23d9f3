"""Files of several pages. None is kept open or decoded, so memory does not grow with their size."""

from abc import ABC, abstractmethod
from itertools import islice
from pathlib import Path
from typing import Literal

from PIL import Image, ImageSequence

from magus_engines.errors import InputError
from magus_runtime.media import files
from magus_runtime.media.files import MediaPath, unreadable
from magus_runtime.media.layout import TextLine
from magus_runtime.media.picture import Picture, as_displayed, open_image

_SUBFILE_TYPE, _PREVIEW_OR_MASK = 254, 0b101  # a TIFF tag, and its bits for what is no page


class Document(ABC):
    kind: Literal["document"] = "document"

    def __init__(self, path: MediaPath, num_pages: int) -> None:
        if num_pages > files.MAX_PAGES:
            raise unreadable(path, files.TOO_MANY_PAGES)
        self.path, self.num_pages = path, num_pages
        self._location = Path(path).absolute()
        self.warnings: list[str] = []

    def page(self, number: int) -> Picture:
        """Pages count from 1."""
        if not 1 <= number <= self.num_pages:
            raise InputError(f"there is no page {number}; give one from 1 to {self.num_pages}")
        return self._render(number)

    def text_layer(self, number: int) -> list[TextLine] | None:
        """None if the page's text is only in its pixels."""
        return None

    def has_figures(self, number: int) -> bool:
        """Whether it has pictures beside its text layer, whose print that layer lacks."""
        return False

    @abstractmethod
    def _render(self, number: int) -> Picture: ...


class Tiff(Document):
    def __init__(self, path: MediaPath, frames: list[int]) -> None:
        super().__init__(path, len(frames))
        self._frames = frames

    def _render(self, number: int) -> Picture:
        with open_image(self._location) as image:
            if image is None:
                raise unreadable(self.path, files.CHANGED)
            image.seek(self._frames[number - 1])
            if image.width * image.height > files.MAX_PIXELS:
                raise unreadable(self.path, files.TOO_LARGE)
            across, down = map(float, image.info.get("dpi", (1, 1)))
            page = as_displayed(image.copy())
        if down > 0 and 1.5 < across / down < 2.5:  # a fax has half as many rows to the inch
            page = page.resize((page.width, round(page.height * across / down)))
        return Picture(page)


def tiff_pages(image: Image.Image) -> list[int]:
    """The frames that are pages, of which there are none in any other format."""
    if image.format != "TIFF":
        return []
    frames = islice(ImageSequence.Iterator(image), 2 * files.MAX_PAGES + 2)  # with a preview each
    pages = [
        index
        for index, frame in enumerate(frames)
        if not frame.getexif().get(_SUBFILE_TYPE, 0) & _PREVIEW_OR_MASK
    ]
    image.seek(0)
    return pages
