"""Text with no chat template around it. Whoever writes it spells the control tokens too."""

from collections.abc import Callable, Sequence

from tokenizers.decoders import DecodeStream

from magus_runtime.llm.messages import ChatTokenizer

_CONTEXT_TOKENS = 8  # are enough for a whole character


def encode_raw(tokenizer: ChatTokenizer, text: str) -> list[int]:
    """With the start token that the tokenizer adds, unless the text opens with it."""
    has_start = bool(bos := tokenizer.named("bos_token")) and text.startswith(bos)
    return tokenizer.backend.encode_batch_fast([text], add_special_tokens=not has_start)[0].ids


def raw_decoder(tokenizer: ChatTokenizer, before: Sequence[int] = ()) -> Callable[[int], str]:
    """Gives the text that each next token adds to those `before`, such as a word's space."""
    backend = tokenizer.backend
    endings = (list(before[-length:]) for length in range(1, _CONTEXT_TOKENS + 1))
    whole = (ids for ids in endings if (text := backend.decode(ids)) and "\ufffd" not in text)
    step = DecodeStream(next(whole, None), skip_special_tokens=True).step
    return lambda token: step(backend, token) or ""
