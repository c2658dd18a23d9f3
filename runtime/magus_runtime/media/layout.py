"""Places on a page, and the text that stands there."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

_PROSE_CHARS = 25  # a shorter piece of text is more likely a cell of a table than a column's line
_MIN_COLUMN_LINES = 3


class Box(NamedTuple):
    """In fractions of the page's width and height, from its top left."""

    left: float = 0.0
    top: float = 0.0
    right: float = 1.0
    bottom: float = 1.0

    @classmethod
    def around(cls, boxes: Iterable["Box"]) -> Self:
        lefts, tops, rights, bottoms = zip(*boxes, strict=True)
        return cls(min(lefts), min(tops), max(rights), max(bottoms))

    @property
    def width(self) -> float:
        return self.right - self.left

    @property
    def height(self) -> float:
        return self.bottom - self.top

    @property
    def centre(self) -> tuple[float, float]:
        return (self.left + self.right) / 2, (self.top + self.bottom) / 2

    def holds(self, x: float, y: float) -> bool:
        return self.left <= x <= self.right and self.top <= y <= self.bottom

    def within(self, outer: "Box") -> "Box":
        """On the page, if this is in fractions of `outer`."""
        left, right = (outer.left + x * outer.width for x in (self.left, self.right))
        top, bottom = (outer.top + y * outer.height for y in (self.top, self.bottom))
        return Box(left, top, right, bottom)

    def padded(self, x: float = 0, y: float = 0) -> "Box":
        """But never past the page's edges."""
        edges = self.left - x, self.top - y, self.right + x, self.bottom + y
        return Box(*(min(1.0, max(0.0, edge)) for edge in edges))

    def turned(self, quarters: int) -> "Box":
        """Where it lies once the page is turned clockwise."""
        box = self
        for _ in range(quarters % 4):
            box = Box(1 - box.bottom, box.left, 1 - box.top, box.right)
        return box


class TextLine(NamedTuple):
    text: str
    box: Box


def grid(rows: int, columns: int, overlap: float) -> list[Box]:
    """Equal boxes that cover the page, row by row. Neighbours share that part of their size."""

    def spans(count: int) -> list[tuple[float, float]]:
        size = 1 / (count - (count - 1) * overlap)
        starts = (index * size * (1 - overlap) for index in range(count))
        return [(start, min(1.0, start + size)) for start in starts]

    return [Box(x0, y0, x1, y1) for y0, y1 in spans(rows) for x0, x1 in spans(columns)]


def strips(width: float, height: float, max_aspect: float, overlap: float) -> list[Box]:
    """The fewest along the longer side of which none is more oblong than that."""
    count = math.ceil((max(width / height, height / width) / max_aspect - overlap) / (1 - overlap))
    return grid(max(1, count), 1, overlap) if height > width else grid(1, max(1, count), overlap)


def in_reading_order(pieces: Sequence[TextLine], slope: float = 0.0) -> list[TextLine]:
    """Pieces side by side become one line, as a label and its value, unless they are columns.

    `slope` is how far a line sinks across the whole page, if that was scanned askew.
    """
    if (gutter := _gutter(pieces)) is not None:
        left = [piece for piece in pieces if piece.box.left < gutter]
        right = [piece for piece in pieces if piece.box.left >= gutter]
        return in_reading_order(left, slope) + in_reading_order(right, slope)

    def level(piece: TextLine) -> float:
        x, y = piece.box.centre
        return y - slope * x

    def half_height(piece: TextLine) -> float:
        return (piece.box.height - abs(slope) * piece.box.width) / 2

    rows: list[list[TextLine]] = []
    for piece in sorted(pieces, key=level):
        row = rows[-1] if rows else []
        is_level = row and level(piece) - level(row[0]) < min(map(half_height, (piece, row[0])))
        if is_level and not any(
            other.box.holds(piece.box.centre[0], other.box.top) for other in row
        ):
            row.append(piece)
        else:
            rows.append([piece])
    return [
        TextLine(
            " ".join(piece.text for piece in sorted(row, key=lambda piece: piece.box.left)),
            Box.around(piece.box for piece in row),
        )
        for row in rows
    ]


def _gutter(pieces: Sequence[TextLine]) -> float | None:
    """The left edge of a second column of prose."""
    prose = [piece.box for piece in pieces if len(piece.text) >= _PROSE_CHARS]
    for x in sorted({round(box.left - 0.01, 2) for box in prose}):
        num_left = sum(box.left < x and box.right <= x + 0.01 for box in prose)
        num_right = sum(box.left >= x for box in prose)
        num_across = len(prose) - num_left - num_right
        if min(num_left, num_right) >= max(_MIN_COLUMN_LINES, 2 * num_across):
            return x
    return None
