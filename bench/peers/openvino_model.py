"""SmolVLM2 in OpenVINO. The peer's own Python runs this file, so it imports nothing of magus.

optimum-intel exports the graphs. Its `generate` would encode the picture and prefill the whole
prompt for each call, so they are run directly, with shared prefixes and batched decoding.
"""

import json
import os
import pickle
import sys
import time
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
from openvino import opset13 as ops

Call = tuple[Sequence[int], int]


def export(checkpoint: str, folder: str) -> None:
    from optimum.intel import OVModelForVisualCausalLM as Exported

    whole, compressed = Path(folder, "unquantised"), Path(folder, "int8")
    Exported.from_pretrained(checkpoint, export=True, compile=False).save_pretrained(whole)
    Exported.from_pretrained(whole, load_in_8bit=True, compile=False).save_pretrained(compressed)
    for path in whole.glob("openvino_*"):
        if "vision" not in path.name:
            path.unlink()


class Model:
    """The cache is one sequence of all that was computed, and a mask shows each call its part."""

    def __init__(self, folder: Path, settings: Mapping[str, Any], num_threads: int) -> None:
        self._folder, self._settings, self._core = folder, settings, ov.Core()
        self._core.set_property(
            "CPU", {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": num_threads}
        )
        self._config = json.loads((folder / "int8/config.json").read_text("utf-8"))
        self._paths: list[tuple[list[int], list[int]]] = []  # each prompt, and its cache slots
        self._num_slots = self._computed_tokens = 0

    def version(self) -> str:
        return ov.get_version()

    def encode(self, tiles: np.ndarray) -> np.ndarray:
        pixels = np.ascontiguousarray(tiles.transpose(0, 3, 1, 2), np.float32) / 127.5 - 1
        return np.concatenate([self._tower.infer([tile[None]])[0][0] for tile in pixels])

    def answer(
        self, embeddings: np.ndarray, rounds: Sequence[Sequence[Call]]
    ) -> tuple[list[list[int]], int]:
        """The replies, and how many tokens went through the decoder."""
        self._decoder.reset_state()
        self._paths, self._num_slots, self._computed_tokens = [], 0, 0
        replies = [reply for calls in rounds for reply in self._round(embeddings, calls)]
        return replies, self._computed_tokens

    def decode_s(self, prefix: Sequence[int], calls: Sequence[Call]) -> float:
        self.answer(no_picture := np.empty(0), [[(prefix, 0)]])
        started_at = time.perf_counter()
        self._round(no_picture, calls)
        return time.perf_counter() - started_at

    def _round(self, embeddings: np.ndarray, calls: Sequence[Call]) -> list[list[int]]:
        tokens = np.array([self._prefill(embeddings, list(p)).argmax() for p, _ in calls])
        steps, paths = [tokens], self._paths[-len(calls) :]
        num_steps = max(length for _, length in calls) - 1
        mask = np.ones((len(calls), self._num_slots + max(num_steps, 0)), np.int64)
        mask[:, : self._num_slots] = [self._mask(slots) for _, slots in paths]
        lengths = np.array([[len(prompt)] for prompt, _ in paths])
        for step in range(num_steps):
            # The first step forks the cache into a row for each call.
            parents = np.arange(len(calls)) * (step > 0)
            rows = self._embed(steps[-1][:, None])
            visible = mask[:, : self._num_slots + 1]
            steps.append(self._step(rows, lengths + step, visible, parents).argmax(1))
        replies = zip(np.transpose(steps).tolist(), calls, strict=True)
        return [reply[: length or 1] for reply, (_, length) in replies]

    def _prefill(self, embeddings: np.ndarray, prompt: list[int]) -> np.ndarray:
        """The last logits. Only what follows the longest cached prefix is computed."""
        shared = (slots[: _common_length(prompt[:-1], held)] for held, slots in self._paths)
        slots = max(shared, key=len, default=[])
        rows = self._embed(np.array([prompt]))
        if len(embeddings):
            rows[0, np.equal(prompt, self._config["image_token_id"])] = embeddings
        positions = np.arange(len(slots), len(prompt))
        mask = np.concatenate([self._mask(slots), np.ones_like(positions)])
        self._paths.append((prompt, [*slots, *range(self._num_slots, len(mask))]))
        return self._step(rows[:, len(slots) :], positions[None], mask[None], np.zeros(1))[0]

    def _mask(self, slots: list[int]) -> np.ndarray:
        mask = np.zeros(self._num_slots, np.int64)
        mask[slots] = 1
        return mask

    def _embed(self, tokens: np.ndarray) -> np.ndarray:
        return self._embedder.infer([tokens])[0]

    def _step(
        self, rows: np.ndarray, positions: np.ndarray, mask: np.ndarray, parents: np.ndarray
    ) -> np.ndarray:
        self._num_slots += rows.shape[1]
        self._computed_tokens += positions.size
        inputs = {
            "inputs_embeds": rows,
            "position_ids": positions,
            "attention_mask": mask,
            "beam_idx": parents.astype(np.int32),
        }
        return self._decoder.infer(inputs, share_outputs=True)[0][:, -1]

    @cached_property
    def _tower(self) -> ov.InferRequest:
        """For one whole tile, so that shapes, positions and mask are constants."""
        model = self._read(self._settings["tower_weights"], "vision_embeddings")
        tile_px, patch_px = (self._config["vision_config"][k] for k in ("image_size", "patch_size"))
        side = tile_px // patch_px
        for name, values in {
            "patch_attention_mask": np.ones((1, side, side)),
            "patch_position_ids": np.arange(side**2)[None],
        }.items():
            port = model.input(name)
            constant = ops.constant(values.astype(port.get_element_type().to_dtype()))
            parameter = port.get_node()
            port.replace(constant.output(0))
            model.remove_parameter(parameter)
        model.reshape([1, 3, tile_px, tile_px])
        return self._compile(model, "tower_")

    @cached_property
    def _embedder(self) -> ov.InferRequest:
        return self._compile(self._read("int8", "text_embeddings"))

    @cached_property
    def _decoder(self) -> ov.InferRequest:
        """With logits for the last token only, as in OpenVINO GenAI."""
        model = self._read("int8", "language")
        head = model.output("logits").get_node()
        while head.get_type_name() != "MatMul":
            head = head.input_value(0).get_node()
        last = ops.slice(head.input_value(0), [-1], [sys.maxsize], [1], [1])
        head.input(0).replace_source_output(last.output(0))
        model.validate_nodes_and_infer_types()
        return self._compile(model, KV_CACHE_PRECISION=self._settings["kv_type"])

    def _read(self, weights: str, part: str) -> ov.Model:
        return self._core.read_model(self._folder / weights / f"openvino_{part}_model.xml")

    def _compile(self, model: ov.Model, prefix: str = "", **properties: str) -> ov.InferRequest:
        properties |= {
            "INFERENCE_PRECISION_HINT": self._settings[f"{prefix}precision"],
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": str(self._settings[f"{prefix}activation_group"]),
        }
        return self._core.compile_model(model, "CPU", properties).create_infer_request()


def _common_length(one: Sequence[int], other: Sequence[int]) -> int:
    differences = (i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


def serve(folder: str, settings: str, num_threads: str) -> None:
    """Calls the methods that the parent process names, until it closes the pipe."""
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what a library prints is no reply
    model = Model(Path(folder), json.loads(settings), int(num_threads))
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        method, arguments = pickle.load(sys.stdin.buffer)
        pickle.dump(getattr(model, method)(*arguments), replies)
        replies.flush()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
