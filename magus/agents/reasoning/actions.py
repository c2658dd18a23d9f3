"""The actions of the reasoning search: experts, augmenters and the user's functions."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

ToolFunction = Callable[[str, list[Path]], str | Awaitable[str]]


@dataclass(frozen=True)
class Action:
    name: str
    inputs: tuple[str, ...]  # it suits a question with any of these; "text" is one with no media
    skill: str  # what the Selector is told


@dataclass(frozen=True)
class Expert(Action):
    """Advises in words."""

    instruction: str


@dataclass(frozen=True)
class Augmenter(Action):
    """Advises with generated media of its one kind of input."""


@dataclass(frozen=True)
class Tool(Action):
    """A user's function, from the question and its files to advice."""

    function: ToolFunction


# Appendix table 5 of the MAGUS paper, under its names.
ACTIONS: dict[str, Action] = {
    action.name: action
    for action in (
        Expert(
            "text_logic_vision_expert",
            ("image", "text"),
            "reads writing, numbers and code, and reasons step by step",
            "Describe any writing or numbers, then reason step by step about the question.",
        ),
        Expert(
            "general_vision_expert",
            ("image",),
            "finds, counts and locates objects",
            "Describe the objects in the image, how many there are and where they are.",
        ),
        Expert(
            "cultural_vision_expert",
            ("image",),
            "knows landmarks, art styles and customs",
            "Describe the place, style and cultural setting of the image.",
        ),
        Augmenter("visual_augmenter", ("image",), "redraws a blurred or unclear picture"),
        Expert(
            "general_audio_expert",
            ("audio",),
            "recognises noises and their surroundings",
            "Describe the sounds in the recording, what makes them and in which order they come.",
        ),
        Expert(
            "speech_audio_expert",
            ("audio",),
            "follows what is said, by whom and in what tone",
            "Report what is said that bears on the question, who says it and in what tone.",
        ),
        Expert(
            "music_audio_expert",
            ("audio",),
            "knows instruments, genres, rhythm and harmony",
            "Describe any music in the recording: its instruments, genre, tempo and mood.",
        ),
        Augmenter("audio_augmenter", ("audio",), "makes a sound to compare the recording with"),
        Expert(
            "narrative_event_reasoning_expert",
            ("video",),
            "follows events, their order and their causes",
            "Tell what happens in the video from start to end, and what leads to what.",
        ),
        Expert(
            "role_interaction_expert",
            ("video",),
            "sees who does what to whom",
            "Describe who and what is in the video, and how they act on each other.",
        ),
        Expert(
            "goal_procedure_expert",
            ("video",),
            "breaks an activity into steps and finds its purpose",
            "List the steps of the activity in the video, and say what they are for.",
        ),
        Expert(
            "emotion_context_expert",
            ("video",),
            "reads feelings and situations",
            "Describe the situation in the video, and the feelings that faces and gestures show.",
        ),
        Augmenter("video_augmenter", ("video",), "makes a clip to compare the motion with"),
    )
}

# The default search's, which show the model more and give no advice.
CLOSER_LOOKS = ("read_text", "zoom", "more_tiles")
