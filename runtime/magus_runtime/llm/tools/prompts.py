"""Tools, earlier calls and their results, in a form that a model's chat template takes."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import TypeVar

from magus_runtime.llm.json_schemas import inlined
from magus_runtime.llm.messages import ChatTokenizer, Message, Part, Prompt, Tool
from magus_runtime.llm.tools.formats import GEMMA, PLAIN, call_format

P = TypeVar("P")

_OFFER = """You have these tools:
{tools}

To use one, reply with only this line, and you will be sent its result:
{call}
If no tool is needed, or you have the results, answer in plain words."""
# Without this, a small model answers each result with another call.
_AFTER_RESULTS = (
    "\n\nUse that to answer my request in words, or call a tool if something is still missing."
)


def with_tools(prompt: Prompt, tools: Sequence[Tool], tokenizer: ChatTokenizer) -> Prompt:
    """Each call in the prompt must be followed by its result, in the order of the calls."""
    if not (tools or any(message.tool_calls for message in prompt.messages)):
        return prompt
    if (form := call_format(tokenizer)) is PLAIN:
        messages = calls_as_text(prompt.messages, _AFTER_RESULTS if tools else "")
        return replace(prompt, messages=_offering(tools, messages) if tools else messages)
    messages = list(prompt.messages if form.is_parallel else _one_by_one(prompt.messages))
    if form is GEMMA:  # whose template shows nothing of a `$ref` or an `anyOf`
        tools = [tool._replace(parameters=inlined(tool.parameters)) for tool in tools]
        messages = list(_words_first(messages))
    return replace(prompt, messages=list(_with_media_apart(messages)), tools=tools)


def calls_as_text(
    messages: Sequence[Message[P]], after_results: str = ""
) -> list[Message[P | str]]:
    """Calls become the assistant's words, and their results the user's."""
    said: list[Message[P | str]] = []
    names: dict[str | None, str] = {}
    for are_results, run in groupby(messages, lambda message: message.role == "tool"):
        if are_results:
            parts: list[P | str] = []
            for result in run:
                parts += [f"The result of {names[result.tool_call_id]}: ", *result.parts, "\n"]
            said.append(Message("user", [*parts[:-1], after_results]))
            continue
        for message in run:
            names |= {call.id: call.name for call in message.tool_calls}
            lines = [PLAIN.written(call.name, call.arguments) for call in message.tool_calls]
            text = "\n".join(filter(None, [message.text, *lines]))
            said.append(Message("assistant", [text]) if lines else message)
    return said


def _offering(tools: Sequence[Tool], messages: list[Message[Part]]) -> list[Message[Part]]:
    listed = (
        f"- {name}: {description} Arguments: {json.dumps(parameters, ensure_ascii=False)}"
        for name, description, parameters, _ in tools
    )
    offer = _OFFER.format(tools="\n".join(listed), call=PLAIN.written("NAME", "{...}"))
    if (first := messages[0]).role == "system":
        return [first.with_parts([*first.parts, f"\n\n{offer}"]), *messages[1:]]
    return [Message("system", [offer]), *messages]


def _one_by_one(messages: Sequence[Message[Part]]) -> Iterator[Message[Part]]:
    """A turn for each call, with its result after it."""
    for index, message in enumerate(messages):
        for at, call in enumerate(message.tool_calls):
            yield replace(message, tool_calls=[call])
            yield messages[index + 1 + at]
        if not message.tool_calls and message.role != "tool":
            yield message


def _words_first(messages: Sequence[Message[Part]]) -> Iterator[Message[Part]]:
    """Gemma's template would put words that led up to calls after the results, and end the turn."""
    for message in messages:
        if message.tool_calls and message.text.strip():
            yield replace(message, tool_calls=())
            message = Message("assistant", [""], message.tool_calls)
        yield message


def _with_media_apart(messages: Sequence[Message[Part]]) -> Iterator[Message[Part]]:
    """Few templates have a place for media in a result, so the user shows it afterwards."""
    for are_results, run in groupby(messages, lambda message: message.role == "tool"):
        media: list[Part] = []
        for message in run:
            if are_results:
                media += [part for part in message.parts if not isinstance(part, str)]
                message = message.with_parts([message.text])
            yield message
        if media:
            yield Message("user", ["The tools also returned this:", *media])
