"""The frames that one question shows the model, within its budget."""

from collections.abc import Iterable, Sequence

from PIL import Image

from magus.pipeline.perception import FRAME_PIXELS, frame_label
from magus.pipeline.recording import InputRecording
from magus_runtime.concurrency import in_thread
from magus_runtime.llm.local import LocalModel
from magus_runtime.llm.messages import Part
from magus_runtime.media import Picture
from magus_runtime.multimodal.pieces import Media

Frame = tuple[InputRecording, float]


class FrameBudget:
    """All are of one size, so the encoder's cache serves them to every agent and later question."""

    def __init__(self, model: LocalModel, max_per_call: int, budget: float) -> None:
        self._model, self.budget, self.max_per_call = model, budget, max_per_call
        self._charged: set[Frame] = set()
        self._prepared: dict[Frame, Media] = {}

    @property
    def num_seen(self) -> int:
        return len(self._charged)

    @property
    def num_left(self) -> float:
        return self.budget - self.num_seen

    def afford(self, frames: Iterable[Frame]) -> list[Frame]:
        """Those that were seen before, and the first others as far as the budget goes."""
        frames = list(frames)
        for frame in frames:
            if self.num_left > 0:
                self._charged.add(frame)
        return [frame for frame in frames if frame in self._charged]

    async def show(self, frames: Sequence[Frame]) -> dict[Frame, list[Part]]:
        """Each after its time."""
        # Only the last calls' pixels are kept, since a full scan sees thousands.
        kept = {frame: self._prepared.pop(frame) for frame in frames if frame in self._prepared}
        if missing := [frame for frame in dict.fromkeys(frames) if frame not in kept]:
            kept |= await in_thread(self._prepare, missing)
        self._prepared = dict([*self._prepared.items()][-2 * self.max_per_call :]) | kept
        return {frame: [frame_label(frame[1]), kept[frame]] for frame in frames}

    def _prepare(self, frames: Sequence[Frame]) -> dict[Frame, Media]:
        prepared = {}
        for recording in dict.fromkeys(recording for recording, _ in frames):
            times_s = [time_s for owner, time_s in frames if owner is recording]
            decoded = recording.source.frames_at(times_s, FRAME_PIXELS)
            for time_s, pixels in zip(times_s, decoded, strict=True):
                picture = Picture(Image.fromarray(pixels))
                prepared[recording, time_s] = self._model.prepare(picture, self.max_per_call)
        return prepared
