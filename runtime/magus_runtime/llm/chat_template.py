"""A checkpoint's chat template, rendered as Transformers renders it."""

import json
import re
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from magus_engines.errors import InputError, ModelError, first_line
from magus_engines.weights.checkpoint import CheckpointFiles

Turn = dict[str, Any]  # OpenAI's message, with a list for its content

# Transformers' own block, which marks the reply for training and changes no text.
_TRAINING_BLOCK = re.compile(r"(\{%-?\s*(?:end)?)generation(?=\s*-?%\})")


class ThoughtMarkers(NamedTuple):
    opener: str
    closer: str
    label: str = ""  # follows the opener, and is no part of the thought


THOUGHT_MARKERS = (
    ThoughtMarkers("<think>", "</think>"),
    ThoughtMarkers("<|channel>", "<channel|>", "thought"),
    ThoughtMarkers("<thought>", "</thought>"),
    ThoughtMarkers("<seed:think>", "</seed:think>"),
    ThoughtMarkers("[THINK]", "[/THINK]"),
)


class ChatTemplate:
    def __init__(self, checkpoint: CheckpointFiles) -> None:
        settings = checkpoint.json("tokenizer_config.json")
        self.source = _source(checkpoint, settings)
        self.named_tokens = _named_tokens(settings)
        try:
            self._template = _environment().from_string(_TRAINING_BLOCK.sub(r"\1with", self.source))
        except TemplateError as error:
            raise checkpoint.damaged("the chat template", error) from error
        # Some take only lists, and others leave a list out or print it as Python would.
        self._takes_strings = self._shows(str) or not self._shows(_as_list)

    def render(self, turns: list[Turn], thinks: bool, tools: Sequence[object] = ()) -> str:
        """Up to the reply. Unless it `thinks`, a thought that the template opens is closed."""
        if self._takes_strings:
            turns = [turn | {"content": _as_string(turn["content"])} for turn in turns]
        rendered = self._render(turns, thinks, tools)
        for opener, closer, label in () if thinks else THOUGHT_MARKERS:
            if rendered.rstrip().endswith(opener + label):
                return f"{rendered}\n{closer}\n\n"
        return rendered

    def _render(self, turns: list[Turn], thinks: bool, tools: Sequence[object] = ()) -> str:
        given = {"tools": tools or None, "documents": None, **self.named_tokens}
        try:
            return self._template.render(
                given, messages=turns, add_generation_prompt=True, enable_thinking=thinks
            )
        except (TemplateError, TypeError) as error:
            raise InputError(
                f"the model's chat template refuses the prompt: {first_line(error)}"
            ) from error

    def _shows(self, as_content: Callable[[str], object]) -> bool:
        said = [("user", "Probe one"), ("assistant", "Probe two"), ("user", "Probe three")]
        try:
            rendered = self._render([{"role": r, "content": as_content(t)} for r, t in said], False)
        except InputError:
            return False
        return all(text in rendered for _, text in said)


def _as_list(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


def _as_string(content: list[dict[str, str]]) -> object:
    is_text = all("text" in part for part in content)
    return "".join(part["text"] for part in content) if is_text else content


def _source(checkpoint: CheckpointFiles, settings: dict[str, Any]) -> str:
    if checkpoint.has("chat_template.jinja"):
        return checkpoint.text("chat_template.jinja")
    if checkpoint.has("chat_template.json"):
        settings = checkpoint.json("chat_template.json")
    if isinstance(source := settings.get("chat_template"), list):
        source = {each["name"]: each["template"] for each in source}.get("default")
    if isinstance(source, str):
        return source
    raise ModelError(f"model {checkpoint.name} has no chat template; use an instruction-tuned one")


def _named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """Such as `bos_token` and `image_token`."""
    extra = settings.get("extra_special_tokens")
    named = settings | (extra if isinstance(extra, dict) else {})
    spelled = {k: v.get("content") if isinstance(v, dict) else v for k, v in named.items()}
    return {k: v for k, v in spelled.items() if k.endswith("_token") and isinstance(v, str)}


def _environment() -> ImmutableSandboxedEnvironment:
    """The dialect that chat templates are written in."""

    def refuse(message: str) -> NoReturn:
        raise TemplateError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)  # Jinja's is for HTML
    environment.globals["raise_exception"] = refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment
