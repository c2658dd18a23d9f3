"""llama.cpp on SmolVLM2 in Q8_0, through the C API that llama-cpp-python 0.3.38 binds.

`pip install llama-cpp-python gguf` compiles it for the host. A prebuilt one is no fair peer.
"""

import ctypes
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import llama_cpp as llama
import numpy as np
import torch
from llama_cpp import mtmd_cpp as mtmd
from PIL import Image

from bench.peers.gguf_files import MODEL, TOWER_TYPES, weights
from bench.report import seconds

_TILE_PX = 512
_MAX_TOKENS = 4096  # attention reads only the part of the cache that is in use
_MAX_CALLS = 32

Call = tuple[Sequence[int], int]  # a prompt, and how many tokens to generate; 0 only reads logits
Rounds = Sequence[Sequence[Call]]


class Settings(NamedTuple):
    flash_attention: bool = True
    kv_type: str = "F16"
    repack: bool = True
    batched: bool = True
    tower_flash_attention: bool = True
    tower_type: str = "BF16"


class Reply(NamedTuple):
    tokens: list[int]  # greedy, and on past the end token
    logits: list[np.ndarray]  # that each token was picked from, or the one row that was read


class LlamaCpp:
    """It takes as many threads as torch does, which by default is one for each core."""

    def __init__(self, settings: Settings, model: str = MODEL) -> None:
        self.settings, folder = settings, weights(model)
        logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
        mtmd.mtmd_helper_log_set(llama._logger.llama_log_callback, None)
        llama.llama_backend_init()

        loading = llama.llama_model_default_params()
        loading.use_extra_bufts = settings.repack
        self._model = llama.llama_model_load_from_file(bytes(folder / "text.gguf"), loading)
        _require(self._model, f"load {folder / 'text.gguf'}")
        vocab, image_token = llama.llama_model_get_vocab(self._model), (llama.llama_token * 1)()
        llama.llama_tokenize(vocab, b"<image>", len("<image>"), image_token, 1, False, True)
        self._vocab_size, self._image_token = llama.llama_vocab_n_tokens(vocab), image_token[0]

        decoder = llama.llama_context_default_params()
        decoder.n_ctx = decoder.n_batch = _MAX_TOKENS
        decoder.n_seq_max, decoder.kv_unified = _MAX_CALLS, True
        decoder.n_threads = decoder.n_threads_batch = torch.get_num_threads()
        decoder.flash_attn_type = settings.flash_attention
        decoder.type_k = decoder.type_v = getattr(llama, f"GGML_TYPE_{settings.kv_type}")
        self._context = llama.llama_init_from_model(self._model, decoder)
        _require(self._context, f"start with {settings}")
        self._cache = llama.llama_get_memory(self._context)
        self._batch = llama.llama_batch_ext_init(self._context)
        self._sequences: list[list[int]] = []  # sequence id -> the tokens whose KV it holds
        self.computed_tokens = 0  # that the last run put through the decoder, generated ones too

        tower = mtmd.mtmd_context_params_default()
        tower.n_threads, tower.print_timings = torch.get_num_threads(), False
        tower.flash_attn_type = settings.tower_flash_attention
        path = folder / f"vision-{settings.tower_type}.gguf"
        self._tower = mtmd.mtmd_init_from_file(bytes(path), self._model, tower)
        _require(self._tower, f"load {path}")
        self._tile: list[Any] = []  # an embedding for each image token

    def run(self, photo: Path, rounds: Rounds) -> list[Reply]:
        """A reply to each call, from an empty cache. The calls of a round share their batches."""
        self._encode(photo)
        return self._answer(rounds)

    def decode_rate(self, branches: int, prefix_tokens: int = 256, steps: int = 48) -> float:
        """Tokens a second over all the branches, which share a prefix that is not timed."""
        prefix = list(range(1000, 1000 + prefix_tokens))
        self._answer([[(prefix, 0)]])
        calls = [([*prefix, 100 + branch], steps) for branch in range(branches)]
        return branches * steps / seconds(self._round, calls)

    def close(self) -> None:
        mtmd.mtmd_free(self._tower)
        llama.llama_batch_ext_free(self._batch)
        llama.llama_free(self._context)
        llama.llama_model_free(self._model)

    def _encode(self, photo: Path) -> None:
        """mtmd cuts a tile-sized picture into a slice and an overview. They are the same."""
        picture = Image.open(photo).convert("RGB").resize((_TILE_PX,) * 2, Image.Resampling.LANCZOS)
        pixels = np.ctypeslib.as_ctypes(np.array(picture).ravel())
        bitmap = mtmd.mtmd_bitmap_init(*picture.size, pixels)
        marker, chunks = mtmd.mtmd_default_marker(), mtmd.mtmd_input_chunks_init()
        text = mtmd.mtmd_input_text(marker, len(marker), False, True)
        failed = mtmd.mtmd_tokenize(self._tower, chunks, text, (ctypes.c_void_p * 1)(bitmap), 1)
        _require(not failed, f"cut {photo}")
        tile = mtmd.mtmd_input_chunks_get(chunks, 1)  # after the text that opens the image
        _require(not mtmd.mtmd_encode_chunk(self._tower, tile), f"encode {photo}")
        shape = mtmd.mtmd_input_chunk_get_n_tokens(tile), llama.llama_model_n_embd(self._model)
        mtmd.mtmd_input_chunks_free(chunks)
        mtmd.mtmd_bitmap_free(bitmap)
        rows = np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(self._tower), shape)
        self._tile = [llama.llama_embd(np.ctypeslib.as_ctypes(row), 1, len(row)) for row in rows]

    def _answer(self, rounds: Rounds) -> list[Reply]:
        llama.llama_memory_clear(self._cache, False)
        self._sequences, self.computed_tokens = [], 0
        if not self.settings.batched:
            rounds = [[call] for calls in rounds for call in calls]
        return [reply for calls in rounds for reply in self._round(calls)]

    def _round(self, calls: Sequence[Call]) -> list[Reply]:
        live = {self._fork(prompt): (prompt, length) for prompt, length in calls}
        replies = {sequence: Reply([], []) for sequence in live}
        while live:
            wanted = {i: [*prompt, *replies[i].tokens] for i, (prompt, _) in live.items()}
            for sequence, logits in zip(wanted, self._step(wanted), strict=True):
                reply, (_, length) = replies[sequence], live[sequence]
                reply.logits.append(logits)
                if length:
                    reply.tokens.append(int(logits.argmax()))
                if len(reply.tokens) == length:
                    del live[sequence]
        return list(replies.values())

    def _fork(self, prompt: Sequence[int]) -> int:
        """A new sequence, which shares the longest cached prefix short of the whole prompt."""
        if (count := prompt.count(self._image_token)) and count != len(self._tile):
            raise ValueError(f"a prompt has {count} image tokens, and the tile {len(self._tile)}")
        new = len(self._sequences)
        _require(new < _MAX_CALLS, f"hold more than {_MAX_CALLS} calls")
        lengths = [_common_length(prompt[:-1], held) for held in self._sequences]
        if length := max(lengths, default=0):
            llama.llama_memory_seq_cp(self._cache, lengths.index(length), new, 0, length)
        self._sequences.append(list(prompt[:length]))
        return new

    def _step(self, wanted: dict[int, list[int]]) -> list[np.ndarray]:
        """Extends each sequence to its wanted tokens in one batch, and returns its last logits."""
        llama.llama_batch_ext_clear(self._batch)
        rows: dict[tuple[int, ...], int] = {}  # a prefix -> the row of its last token
        last_rows = []
        for sequence, tokens in wanted.items():
            cached = len(self._sequences[sequence])
            for end in range(cached + 1, len(tokens) + 1):
                # llama.cpp lets only sequences of one cached length share a row.
                if (key := (cached, *tokens[:end])) in rows:
                    llama.llama_batch_ext_add_seq(self._batch, rows[key], sequence)
                else:
                    rows[key] = self._add_row(sequence, tokens[:end])
            last_rows.append(rows[key])
            self._sequences[sequence] = tokens
        self.computed_tokens += len(rows)
        for row in last_rows:
            llama.llama_batch_ext_set_output_logits(self._batch, row, True)
        failed = llama.llama_process(self._context, llama.LLAMA_PROCESS_TYPE_DECODE, self._batch)
        _require(not failed, f"decode a batch (status {failed})")
        logits = (llama.llama_get_logits_ith(self._context, row) for row in last_rows)
        return [np.ctypeslib.as_array(row, (self._vocab_size,)).copy() for row in logits]

    def _add_row(self, sequence: int, prefix: list[int]) -> int:
        if prefix[-1] == self._image_token:
            embedding = self._tile[prefix.count(self._image_token) - 1]
            row = llama.llama_batch_ext_add_embd(self._batch, sequence, embedding)
        else:
            row = llama.llama_batch_ext_add_token(self._batch, sequence, prefix[-1])
        _require(row >= 0, f"add to a batch (status {row})")
        llama.llama_batch_ext_set_pos(self._batch, row, llama.llama_pos(len(prefix) - 1))
        return row


# What a setting may be, other than its default.
_TOWER_CHOICES = {"tower_flash_attention": [False], "tower_type": TOWER_TYPES}
_DECODER_CHOICES: dict[str, Sequence[Any]] = {
    "flash_attention": [False],
    "kv_type": ["F32"],
    "repack": [False],
}


def fastest(photo: Path, rounds: Rounds, model: str = MODEL) -> tuple[LlamaCpp, dict[str, float]]:
    """The best peer for this work, and each trial's seconds. Tower and decoder are tried apart."""

    def tower_s(peer: LlamaCpp) -> float:
        return min(seconds(peer._encode, photo) for _ in range(2))

    def decoder_s(peer: LlamaCpp) -> float:
        peer.run(photo, [rounds[0][:1]])  # warms up, and leaves the tile
        return seconds(peer._answer, rounds)

    batching = {"batched": [False]} if max(map(len, rounds)) > 1 else {}
    settings, tower_trials = _descend(Settings(), _TOWER_CHOICES, tower_s, model)
    settings, decoder_trials = _descend(settings, _DECODER_CHOICES | batching, decoder_s, model)
    return LlamaCpp(settings, model), tower_trials | decoder_trials


def fastest_at_decoding(branches: int, model: str = MODEL) -> tuple[LlamaCpp, dict[str, float]]:
    """The best peer for `decode_rate`, and each trial's seconds a token."""
    settings, trials = _descend(
        Settings(), _DECODER_CHOICES, lambda peer: 1 / peer.decode_rate(branches, steps=24), model
    )
    return LlamaCpp(settings, model), trials


def _descend(
    start: Settings,
    choices: Mapping[str, Sequence[Any]],
    time_s: Callable[[LlamaCpp], float],
    model: str,
) -> tuple[Settings, dict[str, float]]:
    """Changes one setting at a time, and keeps each change that saves time."""
    best, trials_s = start, {}
    for name, values in choices.items():
        for settings in [best, *(best._replace(**{name: value}) for value in values)]:
            if settings not in trials_s:
                with closing(LlamaCpp(settings, model)) as peer:
                    trials_s[settings] = time_s(peer)
        best = min(trials_s, key=lambda settings: trials_s[settings])
    return best, {
        " ".join(f"{name}={getattr(settings, name)}" for name in choices): trial_s
        for settings, trial_s in trials_s.items()
    }


def _common_length(one: Sequence[int], other: Sequence[int]) -> int:
    differences = (i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


def _require(succeeded: object, action: str) -> None:
    if not succeeded:
        raise RuntimeError(f"llama.cpp could not {action}")
