"""What the tools return. The descriptions go to the assistant, in each tool's output schema."""

from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from magus.mcp.folders import printable

_MAX_WARNINGS = 10


def _few(warnings: list[str]) -> list[str]:
    kept = list(map(printable, dict.fromkeys(warnings)))
    num_more = len(kept) - _MAX_WARNINGS
    return kept[:_MAX_WARNINGS] + [f"and {num_more:,} more warnings"] * (num_more > 0)


# An assistant pays for each digit and each null.
Number = Annotated[float, AfterValidator(lambda number: round(number, 3))]
_OMITTED = Field(exclude_if=lambda value: value is None)
Text = Annotated[str, BeforeValidator(printable)]
Warnings = Annotated[list[str], BeforeValidator(_few)]
NextOffset = Annotated[
    int | None, _OMITTED, Field(description="If there is more, call again with this offset.")
]


class _Reply(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)


class Place(_Reply):
    """A time range of a recording, or a page of a document or picture."""

    file: Text
    start_s: Annotated[Number | None, _OMITTED] = None
    end_s: Annotated[Number | None, _OMITTED] = None
    page: Annotated[int | None, _OMITTED] = None


class Evidence(Place):
    score: Number
    why: Text


class Hit(Place):
    """It has no score, since those of the sources are on different scales."""

    source: str
    """seen (in the picture), said, written (on screen or in a photo) or document."""
    text: Annotated[Text, Field(exclude_if=lambda text: not text)] = ""
    """What is said or written there."""
    is_match: bool
    """If false, it is only among the nearest frames, and probably does not show it."""


class File(_Reply):
    file: Text
    kind: str
    size_bytes: int


class Cue(_Reply):
    start_s: Number
    end_s: Number
    text: str


class Answer(_Reply):
    answer: str
    confidence: Number | None
    """From 0 to 1."""
    evidence: list[Evidence]
    """What the answer rests on, the best first."""
    warnings: Warnings


class Found(_Reply):
    hits: Annotated[list[Hit] | None, _OMITTED] = None
    """Of a search, the best first."""
    files: Annotated[list[File] | None, _OMITTED] = None
    """Of a listing."""
    next_offset: NextOffset = None
    warnings: Warnings


class Transcript(_Reply):
    cues: list[Cue]
    next_offset: NextOffset = None
    speech_ends_s: Number
    """When the last cue of the whole recording ends."""
    warnings: Warnings
