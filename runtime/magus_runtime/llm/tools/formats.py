"""The ways in which models write a call, and finding the one that a chat template has."""

import re
from dataclasses import dataclass

from magus_engines.errors import InputError
from magus_runtime.llm.messages import ChatTokenizer, Message, Prompt, Tool, ToolCall
from magus_runtime.llm.tools.arguments import BareKeyArguments, JsonArguments, TaggedArguments

TOOL_NAME = r"[A-Za-z0-9_.:/-]{1,128}"


@dataclass(frozen=True)
class CallFormat:
    """A call is `opener`, `before`, the name, `between`, the arguments, `after` and `closer`."""

    notation: type[JsonArguments]
    before: str
    between: str
    after: str
    # These are tokens. Without a closer, the opener is optional.
    opener: str = ""
    closer: str = ""
    quote: str = ""
    # These are regular expressions.
    gap: str = r"[ \n]{1,2}"  # may come before a call
    lead: str = ""  # the spellings of `before`, if models have several
    is_parallel: bool = True  # a turn may have several calls

    def written(self, name: str, arguments: str) -> str:
        call = f"{self.before}{name}{self.between}{arguments}{self.after}"
        return f"{self.opener}{call}{self.closer}" if self.closer else call


HERMES = CallFormat(
    JsonArguments, '\n{"name": "', '", "arguments": ', "}\n", "<tool_call>", "</tool_call>"
)
XML = CallFormat(
    TaggedArguments, "\n<function=", ">\n", "</function>\n", "<tool_call>", "</tool_call>"
)
GEMMA = CallFormat(BareKeyArguments, "call:", "", "", "<|tool_call>", "<tool_call|>", '<|"|>')
LLAMA = CallFormat(
    JsonArguments,
    '{"name": "',
    '", "parameters": ',
    "}",
    "<|python_tag|>",
    lead=r'\{(?:"type": "function", )?"name": "',
    is_parallel=False,
)
# Our own, for a template that has none of those. Models like to put it in a code block.
PLAIN = CallFormat(
    JsonArguments,
    '{"tool": "',
    '", "arguments": ',
    "}",
    "<tool_call>",  # which Qwen2.5-VL has learnt, though its template has no tools
    gap=r"(?:[ \n]{0,2}```[a-z_]{0,12}){0,2}[ \n]{0,2}",
    lead=r'\{[ \n]{0,5}"tool": ?"',
)

_SPELLINGS = {  # of the probe's arguments
    HERMES: '{"key": "word"}',
    XML: "<parameter=key>word</parameter>",
    GEMMA: '{key:<|"|>word<|"|>}',
    LLAMA: '{"key": "word"}',
}
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_PROBE = Prompt(
    [
        Message("user", ["Probe."]),
        Message("assistant", [""], [ToolCall("probe0001", "probe", '{"key": "word"}')]),
        Message("tool", ["Probed."], tool_call_id="probe0001"),
    ],
    tools=[Tool("probe", "Probes.", _SCHEMA)],
)


def call_format(tokenizer: ChatTokenizer) -> CallFormat:
    """By what the template makes of a tool, a call of it and its result."""
    try:
        rendered = _unspaced(tokenizer.render(_PROBE))
    except InputError:
        return PLAIN
    for each, arguments in _SPELLINGS.items():
        shown = _unspaced(each.written("probe", arguments)), "Probes.", "Probed."
        needed = {each.opener, each.closer, each.quote} - {""} if each.closer else set()
        if all(text in rendered for text in shown) and needed <= tokenizer.added_tokens.keys():
            return each
    return PLAIN


def _unspaced(text: str) -> str:
    return re.sub(r"\s", "", text)
