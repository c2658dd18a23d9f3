"""llama.cpp on SmolVLM2 in Q8_0, through the C API that llama-cpp-python 0.3.38 binds.

`pip install llama-cpp-python gguf` compiles it for the host. A prebuilt one is no fair peer.
"""

import ctypes
import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

import llama_cpp as llama
import numpy as np
import torch
from llama_cpp import mtmd_cpp as mtmd

from bench.peers.gguf_files import weights
from bench.peers.isolation import IsolatedPeer
from bench.peers.trials import Call, Entrant, Rounds, Settings
from bench.report import seconds

_MAX_TOKENS = 4096  # attention reads only the part of the cache that is in use
_MAX_CALLS = 32


def entrant(has_batches: bool) -> Entrant:
    defaults = {"flash_attention": True, "kv_type": "F16", "repack": True, "batched": True}
    return Entrant(
        partial(IsolatedPeer, LlamaCpp),
        defaults | {"tower_flash_attention": True, "tower_type": "BF16"},
        [{"tower_flash_attention": False}, {"tower_type": "Q8_0"}, {"tower_type": "F16"}],
        [
            {"flash_attention": False},
            {"kv_type": "F32"},
            {"repack": False},
            *[{"batched": False}] * has_batches,
        ],
    )


class LlamaCpp:
    """It takes as many threads as torch does, which by default is one for each core."""

    version = llama.__version__

    def __init__(self, settings: Settings) -> None:
        self._batched, folder = settings["batched"], weights()
        logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
        mtmd.mtmd_helper_log_set(llama._logger.llama_log_callback, None)
        llama.llama_backend_init()

        loading = llama.llama_model_default_params()
        loading.use_extra_bufts = settings["repack"]
        self._model = llama.llama_model_load_from_file(bytes(folder / "text.gguf"), loading)
        _require(self._model, f"load {folder / 'text.gguf'}")
        vocab, image_token = llama.llama_model_get_vocab(self._model), (llama.llama_token * 1)()
        llama.llama_tokenize(vocab, b"<image>", len("<image>"), image_token, 1, False, True)
        self._vocab_size, self._image_token = llama.llama_vocab_n_tokens(vocab), image_token[0]

        decoder = llama.llama_context_default_params()
        decoder.n_ctx = decoder.n_batch = _MAX_TOKENS
        decoder.n_seq_max, decoder.kv_unified = _MAX_CALLS, True
        decoder.n_threads = decoder.n_threads_batch = torch.get_num_threads()
        decoder.flash_attn_type = settings["flash_attention"]
        decoder.type_k = decoder.type_v = getattr(llama, f"GGML_TYPE_{settings['kv_type']}")
        self._context = llama.llama_init_from_model(self._model, decoder)
        _require(self._context, f"start with {settings}")
        self._cache = llama.llama_get_memory(self._context)
        self._batch = llama.llama_batch_ext_init(self._context)
        self._sequences: list[list[int]] = []  # sequence id -> the tokens whose KV it holds
        self.computed_tokens = 0

        tower = mtmd.mtmd_context_params_default()
        tower.n_threads, tower.print_timings = torch.get_num_threads(), False
        tower.flash_attn_type = settings["tower_flash_attention"]
        path = folder / f"vision-{settings['tower_type']}.gguf"
        self._tower = mtmd.mtmd_init_from_file(bytes(path), self._model, tower)
        _require(self._tower, f"load {path}")
        self._embeddings: list[Any] = []  # one for each image token

    def encode(self, tiles: np.ndarray) -> np.ndarray:
        return np.concatenate([self._encode(tile) for tile in tiles])

    def answer(self, embeddings: np.ndarray, rounds: Rounds) -> list[list[int]]:
        """The calls of a round share their batches."""
        self._embeddings = [
            llama.llama_embd(np.ctypeslib.as_ctypes(row), 1, len(row)) for row in embeddings
        ]
        llama.llama_memory_clear(self._cache, False)
        self._sequences, self.computed_tokens = [], 0
        if not self._batched:
            rounds = [[call] for calls in rounds for call in calls]
        return [reply for calls in rounds for reply in self._round(calls)]

    def decode_s(self, prefix: Sequence[int], calls: Sequence[Call]) -> float:
        self.answer(np.empty(0), [[(prefix, 0)]])
        return seconds(self._round, calls)

    def close(self) -> None:
        mtmd.mtmd_free(self._tower)
        llama.llama_batch_ext_free(self._batch)
        llama.llama_free(self._context)
        llama.llama_model_free(self._model)

    def _encode(self, pixels: np.ndarray) -> np.ndarray:
        """mtmd cuts a tile-sized picture into a slice and an overview. They are the same."""
        bitmap = mtmd.mtmd_bitmap_init(*pixels.shape[:2], np.ctypeslib.as_ctypes(pixels.ravel()))
        marker, chunks = mtmd.mtmd_default_marker(), mtmd.mtmd_input_chunks_init()
        text = mtmd.mtmd_input_text(marker, len(marker), False, True)
        failed = mtmd.mtmd_tokenize(self._tower, chunks, text, (ctypes.c_void_p * 1)(bitmap), 1)
        _require(not failed, "read a tile")
        tile = mtmd.mtmd_input_chunks_get(chunks, 1)  # after the text that opens the image
        _require(not mtmd.mtmd_encode_chunk(self._tower, tile), "encode a tile")
        shape = mtmd.mtmd_input_chunk_get_n_tokens(tile), llama.llama_model_n_embd(self._model)
        mtmd.mtmd_input_chunks_free(chunks)
        mtmd.mtmd_bitmap_free(bitmap)
        return np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(self._tower), shape).copy()

    def _round(self, calls: Sequence[Call]) -> list[list[int]]:
        live = {self._fork(prompt): (prompt, length) for prompt, length in calls}
        replies: dict[int, list[int]] = {sequence: [] for sequence in live}
        while live:
            wanted = {i: [*prompt, *replies[i]] for i, (prompt, _) in live.items()}
            for sequence, logits in zip(wanted, self._step(wanted), strict=True):
                replies[sequence].append(int(logits.argmax()))
                if len(replies[sequence]) >= live[sequence][1]:
                    del live[sequence]
        return list(replies.values())

    def _fork(self, prompt: Sequence[int]) -> int:
        """A new sequence, which shares the longest cached prefix short of the whole prompt."""
        if (count := prompt.count(self._image_token)) != len(self._embeddings):
            raise ValueError(f"{count} image tokens have {len(self._embeddings)} embeddings")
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
        return [np.ctypeslib.as_array(row, (self._vocab_size,)) for row in logits]

    def _add_row(self, sequence: int, prefix: list[int]) -> int:
        if prefix[-1] == self._image_token:
            embedding = self._embeddings[prefix.count(self._image_token) - 1]
            row = llama.llama_batch_ext_add_embd(self._batch, sequence, embedding)
        else:
            row = llama.llama_batch_ext_add_token(self._batch, sequence, prefix[-1])
        _require(row >= 0, f"add to a batch (status {row})")
        llama.llama_batch_ext_set_pos(self._batch, row, llama.llama_pos(len(prefix) - 1))
        return row


def _common_length(one: Sequence[int], other: Sequence[int]) -> int:
    differences = (i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


def _require(succeeded: object, action: str) -> None:
    if not succeeded:
        raise RuntimeError(f"llama.cpp could not {action}")
