"""All the actions that searches may take: the paper's, a profile's and a program's."""

import re
from collections.abc import Collection, Mapping

from magus.agents.cognition.plan import MEDIA
from magus.agents.generation.prompts import PROMPT_EXPERTS, PromptExpert
from magus.agents.reasoning.actions import (
    ACTIONS,
    CLOSER_LOOKS,
    Action,
    Augmenter,
    Expert,
    Tool,
    ToolFunction,
)
from magus.pipeline.question import LETTERS
from magus.profile import ExpertSettings, SearchSettings
from magus.validation import unknown
from magus_engines.errors import InputError


class ActionRegistry:
    def __init__(
        self, experts: Mapping[str, ExpertSettings], has_remote_experts: bool = False
    ) -> None:
        self._has_remote_experts = has_remote_experts
        self._reasoning, self._generation = dict(ACTIONS), dict(PROMPT_EXPERTS)
        for name, expert in experts.items():
            skill, instruction = expert.skill, expert.instruction
            if expert.task == "understand":
                self._add(Expert(name, _inputs(expert.modality), skill, instruction))
            elif expert.modality:
                self._add(PromptExpert(name, expert.modality, skill, instruction))
            else:
                raise InputError(f"experts.{name}.modality is missing; say what it helps to make")

    def add_tool(self, name: str, skill: str, function: ToolFunction, modality: str | None) -> None:
        if not (isinstance(skill, str) and skill.strip() and callable(function)):
            raise InputError("an action needs a name, its skill in words, and a function")
        self._add(Tool(name, _inputs(modality), skill, function))

    def require(self, names: list[str] | None) -> None:
        known = [*self._reasoning, *CLOSER_LOOKS, *self._generation]
        for name in names or []:
            if name not in known:
                raise InputError(unknown("action", name, known))

    def takes_advice(self, kinds: Collection[str], settings: SearchSettings) -> bool:
        """Under `auto`, only if the user has named or added an adviser, or given it a model."""
        actions, _ = self.for_reasoning(kinds, settings)
        is_named = any(name in self._reasoning for name in settings.actions or ())
        is_stock = all(isinstance(a, Expert) and a.name in ACTIONS for a in actions)
        return settings.expansion != "auto" or is_named or not is_stock or self._has_remote_experts

    def for_reasoning(
        self, kinds: Collection[str], settings: SearchSettings
    ) -> tuple[list[Action], list[str]]:
        """Those that suit these kinds of input, and a warning for any other that is named."""
        names = self._reasoning if settings.actions is None else dict.fromkeys(settings.actions)
        named = [self._reasoning[name] for name in names if name in self._reasoning]
        suitable = [action for action in named if set(action.inputs) & set(kinds or ["text"])]
        if settings.actions is None:
            plain = [action for action in suitable if not isinstance(action, Augmenter)]
            return suitable if settings.augmenters else plain, []
        unsuitable = [action for action in named if action not in suitable]
        warnings = [f"{a.name} was left out: it needs {a.inputs[0]} input" for a in unsuitable]
        if named or settings.expansion != "auto":
            looks = (name for name in names if name in CLOSER_LOOKS and name not in self._reasoning)
            warnings += [f"{name} was left out: it cannot go with experts" for name in looks]
        return suitable, warnings

    def for_generation(self, modality: str, settings: SearchSettings) -> list[PromptExpert]:
        names = self._generation if settings.actions is None else dict.fromkeys(settings.actions)
        named = [self._generation[name] for name in names if name in self._generation]
        return [expert for expert in named if expert.modality == modality]

    def _add(self, action: Action | PromptExpert) -> None:
        name = action.name
        if not (isinstance(name, str) and re.fullmatch(r"[\w-]+", name)):
            raise InputError(f"an action cannot be named {name!r}; use letters, digits, - and _")
        if name in self._reasoning or name in self._generation:
            raise InputError(f"there is already an action {name!r}; choose another name")
        size = len(self._generation if isinstance(action, PromptExpert) else self._reasoning)
        if size == len(LETTERS):  # the Selector picks by letter
            raise InputError(f"{name} is one action too many; a task takes {size}, ours included")
        if isinstance(action, PromptExpert):
            self._generation[name] = action
        else:
            self._reasoning[name] = action


def _inputs(modality: str | None) -> tuple[str, ...]:
    if modality is None:
        return (*MEDIA, "text")
    if modality not in MEDIA:
        raise InputError(unknown("modality", str(modality), list(MEDIA)))
    return (modality,)
