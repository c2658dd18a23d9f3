"""The gate, and the Perceiver, the Planner and the Reflector as a small model can play them.

A small model cannot write a plan, but it can say what one phrase asks for. The Planner reads each
phrase alone. The Reflector reads it again after the plan's earlier phrases, and so finds the steps
that are missing or that only continue another. Their two beliefs are averaged.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from magus.agents.cognition.guided import media_hints, prompts
from magus.agents.cognition.guided import phrases as phrasing
from magus.agents.cognition.guided.steps import referent, steps_of
from magus.agents.cognition.plan import MEDIA, Plan, plain_plan
from magus.agents.replies import first_line_of, labelled, labelling, pick, quoted, say
from magus.pipeline.step_inputs import StepInputs
from magus.profile import SearchSettings
from magus_runtime.concurrency import together
from magus_runtime.llm.client import ModelClient
from magus_runtime.llm.local import ModelSession
from magus_runtime.llm.messages import Message, Part, Prompt

# Set on bench/labels/instructions_tuning.jsonl.
_GATE_BELIEF, _MEDIUM_BELIEF, _TEXT_BELIEF = 0.7, 0.4, 0.5
_SURE_BELIEF = 0.98  # from there on, the model decides whatever the words suggest
_THING_BELIEF, _DEPICTED_THING_BELIEF = 0.86, 0.8
_INTENT_TOKENS = 40

Beliefs = NDArray[np.float64]  # (phrases, labels)


async def warm_up(model: ModelClient) -> None:
    """Puts the gate's examples in the KV cache."""
    await _gate(model, "")


async def guided_plan(
    model: ModelSession,
    text: str,
    kinds: Sequence[str],
    inputs: StepInputs,
    settings: SearchSettings,
    is_closed: bool,
    warn: Callable[[str], object],
) -> Plan:
    """In doubt a request is for text. Nothing is planned that the system messages forbid."""
    planner, own = model.client("planner"), phrasing.without_pasted(text)
    belief = await _gate(planner, own)
    if belief <= _GATE_BELIEF or (
        belief < _SURE_BELIEF and not await _has_cue(planner, own, kinds)
    ):
        return plain_plan(text, kinds)

    phrases = phrasing.split(text)
    proposed = await _propose(planner, phrases)
    questions = await _plain_questions(planner, phrases)
    labels = _decide(proposed, questions)
    for _ in range(settings.plan_revisions):
        revised = _decide((proposed + await _reflect(planner, phrases, labels)) / 2, questions)
        if revised == labels:
            break
        labels = revised
    system = [message for message in inputs.history if message.role == "system"]
    wanted = [modality for modality in MEDIA if modality in labels and system]
    for modality in wanted:
        if not await _is_allowed(planner, system, modality):
            warn(f"no {modality} was made, since the system message seems to forbid it")
            labels = ["text" if label == modality else label for label in labels]
    if not set(labels) & set(MEDIA):
        return plain_plan(text, kinds)

    steps = steps_of(phrases, labels, kinds)
    if len(steps) > (limit := settings.max_plan_steps):
        warn(f"only {limit} of {len(steps)} steps are planned; raise search.max_plan_steps")
        steps = steps[:limit]
    if is_closed and all(step.task == "generate" for step in steps):  # the choices need an answer
        steps += plain_plan(text, kinds).steps
    paths, captions = list(inputs.captions), list(inputs.captions.values())
    named = {index: referent(step.instruction, captions) for index, step in enumerate(steps)}
    pictures = {index: paths[own] for index, own in named.items() if own is not None}
    return Plan(await perceive(model.client("perceiver"), text, inputs.parts), steps, pictures)


async def _gate(model: ModelClient, text: str) -> float:
    """The belief that the text wishes for media."""
    prompt = labelling(prompts.GATE, labelled(prompts.GATE_EXAMPLES), text)
    beliefs = await pick(model, prompt, ["tell", "make"])
    return beliefs[1] if beliefs else 0.0


async def _has_cue(model: ModelClient, text: str, kinds: Sequence[str]) -> bool:
    """The model tells a dragon from a budget far better alone than after "Create a"."""

    async def is_media(cue: media_hints.MediaHint) -> bool:
        prompt = labelling(prompts.FORM, labelled(prompts.FORM_EXAMPLES), cue.thing)
        beliefs = await pick(model, prompt, ["text", "picture"])
        bar = _DEPICTED_THING_BELIEF if cue.is_depicted else _THING_BELIEF
        return beliefs is not None and beliefs[1] > bar

    found = media_hints.hints_of(text, has_media=bool(kinds))[: phrasing.MAX_PHRASES]
    return not all(cue.thing for cue in found) or any(await together(map(is_media, found)))


async def _is_allowed(model: ModelClient, system: Sequence[Message], modality: str) -> bool:
    asked = Message("user", [prompts.PERMISSION.format(prompts.PRODUCTS[modality])])
    belief, _ = await pick(model, Prompt([*system, asked]), ["yes", "no"]) or (0.5, 0.5)
    instructions = "\n".join(str(part) for message in system for part in message.parts)
    return belief > (
        _SURE_BELIEF if media_hints.seems_to_forbid(instructions, modality) else 1 - _SURE_BELIEF
    )


async def _plain_questions(model: ModelClient, phrases: Sequence[str]) -> set[int]:
    """The gate judges these: the Planner takes "What song is this?" for a wish to hear one."""
    indexes = phrasing.whole_questions(phrases)
    beliefs = await together(_gate(model, phrases[index]) for index in indexes)
    return {index for index, belief in zip(indexes, beliefs, strict=True) if belief <= _GATE_BELIEF}


async def perceive(model: ModelClient, text: str, parts: Sequence[Part]) -> str:
    asked = Message("user", [*parts, f"Request: {quoted(text)}\n{prompts.PERCEIVER}"])
    reply = await say(model, Prompt([asked], f" {prompts.PERCEIVER_START}"), _INTENT_TOKENS)
    wish = first_line_of(reply.text)
    return f"{prompts.PERCEIVER_START} {wish}" if wish and reply.is_complete else text


async def _propose(model: ModelClient, phrases: Sequence[str]) -> Beliefs:
    examples = labelled(prompts.PLANNER_EXAMPLES)
    return await _believe(model, [labelling(prompts.PLANNER, examples, p) for p in phrases])


async def _reflect(model: ModelClient, phrases: Sequence[str], labels: Sequence[str]) -> Beliefs:
    examples = "".join(f"{labelled(request)}\n" for request in prompts.REFLECTOR_EXAMPLES)
    plan = list(zip(phrases, labels, strict=True))
    asked = [
        labelling(prompts.REFLECTOR, examples + labelled(plan[:index]), phrase)
        for index, phrase in enumerate(phrases)
    ]
    return await _believe(model, asked)


async def _believe(model: ModelClient, asked: Sequence[Prompt]) -> Beliefs:
    beliefs = await together(pick(model, prompt, prompts.LABELS) for prompt in asked)
    return np.array([belief or [0.0] * len(prompts.LABELS) for belief in beliefs])


def _decide(beliefs: Beliefs, questions: set[int]) -> list[str]:
    def label(text: float, *media: float) -> str:
        if max(media) > _MEDIUM_BELIEF:
            return MEDIA[media.index(max(media))]
        return "text" if text > _TEXT_BELIEF else "nothing"

    rows = enumerate(beliefs.tolist())
    return ["text" if index in questions else label(*row[:-1]) for index, row in rows]
