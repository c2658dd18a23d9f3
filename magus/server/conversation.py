"""A chat's messages, as the turns and the request that agents work on."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from magus.pipeline.inputs import InputMessage, files_of
from magus.server.attachments import Attachments
from magus.server.errors import ApiError, refused
from magus.server.schemas import ContentPart
from magus_runtime.llm.messages import Message
from magus_runtime.llm.tools.prompts import calls_as_text

_WORDLESS = "Describe this, and answer anything that it asks."
_MAX_SHOWN = 8  # of the files that were made in earlier turns, the latest
_OUR_LINK = re.compile(r"!?\[([\w ,.]{0,300})\]\(http[^()\s]{0,300}/v1/files/(file-\w+)/content\)")


async def turns_of(
    messages: list[Message[ContentPart]], field: str, attachments: Attachments, is_searched: bool
) -> list[InputMessage]:
    """`field` is where the request has them."""
    turns = []
    for i in _with_results_in_order(messages, field):
        message, parts = messages[i], list[str | Path]()
        for j, part in enumerate(message.parts):
            param = part.param or f"{field}.{i}.content.{j}"
            if (source := part.source) is None:
                follows_text = bool(parts) and isinstance(parts[-1], str)
                parts.append("\n" * follows_text + (part.text or ""))
            elif message.role not in ("user", "tool"):
                raise refused(param, "only the user's and the tools' messages can hold media")
            else:
                parts.append(await attachments.add(source, param))
        turns.append(message.with_parts(parts or [""]))
    if is_searched:
        turns = calls_as_text(turns)
        await _show_what_was_made(turns, attachments)
    return turns


def request_of(turn: InputMessage) -> str:
    return _WORDLESS if files_of([turn]) and not turn.text.strip() else turn.text


def labels_of(turn: InputMessage) -> list[str]:
    """The text before each file. None if all the text is in one place, as a mere question."""
    runs = [""]
    for part in turn.parts:
        if isinstance(part, str):
            runs[-1] += part
        else:
            runs.append("")
    return runs[:-1] if sum(bool(run.strip()) for run in runs) > 1 else []


def link_to(artifact: dict[str, Any]) -> str:
    """In Markdown, with no character of the prompt that could be markup."""
    words = " ".join(re.findall(r"\w+[,.]?", artifact["prompt"]))[:300]
    return "!" * (artifact["modality"] == "image") + f"[{words}]({artifact['url']})"


def _with_results_in_order(messages: list[Message[ContentPart]], field: str) -> list[int]:
    """Their indices. Most chat templates match a result to its call only by their order."""
    order: list[int] = []
    awaited: list[tuple[str, int]] = []  # the id of a call, and its result's place in `order`
    for index, message in enumerate(messages):
        if message.role != "tool":
            if awaited:
                break
            awaited = [(call.id, index + 1 + at) for at, call in enumerate(message.tool_calls)]
            order += [index] * (1 + len(awaited))
        elif found := next((each for each in awaited if each[0] == message.tool_call_id), None):
            awaited.remove(found)
            order[found[1]] = index
        else:
            id_ = message.tool_call_id
            raise refused(field, f"the result for {id_!r:.80} does not follow a call with that id")
    if awaited:
        raise refused(field, f"the call {awaited[0][0]!r:.80} is not followed by its result")
    return order


async def _show_what_was_made(turns: list[InputMessage], attachments: Attachments) -> None:
    """After each reply that links to its files, so that "now make it blue" has its "it"."""
    num_left = _MAX_SHOWN
    for index, turn in reversed(list(enumerate(turns))):
        if num_left and turn.role == "assistant" and (links := _OUR_LINK.findall(turn.text)):
            shown: list[str | Path] = []
            for words, id_ in links[-num_left:]:
                with suppress(ApiError):  # it has expired
                    shown.append(await attachments.add(id_, "messages"))
                shown.append(words)
                num_left -= 1
            said = [_OUR_LINK.sub("", str(part)).strip() for part in turn.parts]
            turns[index : index + 1] = turn.with_parts(said), Message("user", shown)
