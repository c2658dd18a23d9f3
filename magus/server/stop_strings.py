"""Ending a text at a stop string, while it is being sent."""

from collections.abc import Sequence


class StopCutter:
    """Holds back the end of the text for as long as it may be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self.held, self.is_stopped = stops, "", False

    def feed(self, piece: str) -> str:
        if self.is_stopped:
            return ""
        text = self.held + piece
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self.held, self.is_stopped = "", True
            return text[: min(found)]
        open_ends = (
            i for i in range(len(text)) if any(s.startswith(text[i:]) for s in self._stops)
        )
        cut = next(open_ends, len(text))
        self.held = text[cut:]
        return text[:cut]


def cut_at(text: str, stops: Sequence[str]) -> str:
    cutter = StopCutter(stops)
    return cutter.feed(text) + cutter.held
