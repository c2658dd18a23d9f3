"""Where later calls will leave a prompt, so that a recurrent model saves its state there.

Calls that are in flight together show the scheduler where they part. These are the forks of calls
that have not come yet. Each costs a step and a state, so short stretches of text get none.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from tokenizers import Encoding

from magus_runtime.core.call import EncodedPrompt
from magus_runtime.llm.messages import ChatTokenizer, Message, Prompt, with_media

_LONG_TEXT_CHARS = 400  # such as a system message, a page or a transcript
_LONG_TURN_TOKENS = 128
_OTHER_TEXT = "\n\ufffd"  # agents start their parts on a new line
# Around the place where two texts part, as far as their tokens may differ for it.
_TOKENS_BEFORE, _CHARS_AFTER = 8, 128


class _TokenizedPrompt:
    """Finds how many tokens another prompt shares with it, without tokenizing all of that."""

    def __init__(self, prompt: Prompt, tokenizer: ChatTokenizer) -> None:
        self._tokenizer, self._text = tokenizer, tokenizer.markup(prompt)
        # Only a batch releases the GIL.
        self._outline = tokenizer.backend.encode_batch([self._text], add_special_tokens=False)[0]
        outline = self._outline.ids
        self.encoded = with_media(outline, prompt.media)
        self._growth, place = dict[int, int](), -1  # of a placeholder, by its place in the outline
        for media in prompt.media:
            place = outline.index(media.placeholder, place + 1)
            self._growth[place] = len(media.tokens) - 1

    def shared_with(self, other: Prompt) -> int:
        texts = self._text, self._tokenizer.markup(other)
        num_chars = _common_length(*(np.frombuffer(t.encode("utf-32-le"), np.int32) for t in texts))
        first = max(0, self._num_within(num_chars) - _TOKENS_BEFORE)
        start = _chars_of(self._outline, first)[0] if first else 0
        windows = (text[start : num_chars + _CHARS_AFTER] for text in texts)
        ours, theirs = (
            self._tokenizer.backend.encode(w, add_special_tokens=False) for w in windows
        )
        num_common = _common_length(np.array(ours.ids), np.array(theirs.ids))
        end = start + (_chars_of(ours, num_common - 1)[1] if num_common else 0)
        shared = self._num_within(min(end, num_chars))
        return shared + sum(more for place, more in self._growth.items() if place < shared)

    def _num_within(self, num_chars: int) -> int:
        """Of the outline's tokens."""
        places = range(len(self._outline))
        return bisect_right(places, num_chars, key=lambda place: _chars_of(self._outline, place)[1])


def encode_with_forks(prompt: Prompt, tokenizer: ChatTokenizer) -> EncodedPrompt:
    """They lie after the last media and long text, the shared parts, examples, and the turn."""
    messages, tokenized = prompt.messages, _TokenizedPrompt(prompt, tokenizer)
    encoded = tokenized.encoded

    def shared_with(other: Sequence[Message], reply_start: str = "") -> int:
        return tokenized.shared_with(
            replace(prompt, messages=other, reply_start=reply_start, thinks=False)
        )

    def fork_after(turn: int, num_parts: int) -> int:
        message = messages[turn]
        if message.role != "user" or (num_parts == len(message.parts) and turn + 1 < len(messages)):
            return shared_with([*messages[: turn + 1], *_next_turns(message)])
        parts = [*message.parts[:num_parts], _OTHER_TEXT]
        return shared_with([*messages[:turn], message.with_parts(parts)])

    ends = [(i, j + 1, part) for i, m in enumerate(messages) for j, part in enumerate(m.parts)]
    media = [(i, n) for i, n, part in ends if not isinstance(part, str)]
    texts = [(i, n) for i, n, p in ends[:-1] if isinstance(p, str) and len(p) >= _LONG_TEXT_CHARS]
    forks = {fork_after(*place) for place in {*media[-1:], *texts[-1:]}}
    if declared := prompt.num_shared_parts:  # after them, a sibling's turn goes on or ends
        ended = [*messages[:-1], messages[-1].with_parts(messages[-1].parts[:declared])]
        forks.add(min(fork_after(len(messages) - 1, declared), shared_with(ended)))
    if examples := prompt.reply_start.rpartition("\n")[0]:  # only the last line is this call's
        forks.add(shared_with(messages, examples + _OTHER_TEXT))
    # Templates drop the start of a reply, which opens its thoughts, when it becomes history.
    elif not declared and len(encoded.tokens) - max(forks, default=0) >= _LONG_TURN_TOKENS:
        forks.add(shared_with([*messages, *_next_turns(messages[-1])]))
    return encoded._replace(forks=sorted(forks))


def _chars_of(encoding: Encoding, place: int) -> tuple[int, int]:
    """Unlike `offsets`, it does not make a list of them all."""
    chars = encoding.token_to_chars(place)
    assert chars
    return chars


def _common_length(ours: np.ndarray, theirs: np.ndarray) -> int:
    length = min(len(ours), len(theirs))
    return int(np.append(ours[:length] != theirs[:length], True).argmax())


def _next_turns(last: Message) -> list[Message]:
    reply = [Message("assistant", [_OTHER_TEXT])] if last.role in ("user", "tool") else []
    return [*reply, Message("user", [_OTHER_TEXT])]
