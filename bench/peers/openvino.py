"""OpenVINO on SmolVLM2 with 8-bit weights, in the environment whose Python MAGUS_OPENVINO names.

That needs `optimum-intel "transformers==4.57.*" num2words`, since the export fails in version 5.
"""

import json
import os
import pickle
import subprocess
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from bench.peers.gguf_files import MODEL
from bench.peers.trials import Call, Entrant, Rounds, Settings

_FOLDER = Path(__file__).parents[2] / "build/openvino"
_ENV = os.environ | {"OPENVINO_TELEMETRY_OPTOUT": "1"}  # or each import reports to a server
_WHOLE_ROW = 2**64 - 1


def entrant() -> Entrant:
    """Dynamic quantisation rounds activations to 8 bits, in groups of `activation_group`."""
    defaults = {"precision": "f32", "activation_group": 32, "kv_type": "u8"}
    return Entrant(
        OpenVino,
        defaults
        | {"tower_precision": "f32", "tower_activation_group": 32, "tower_weights": "int8"},
        [
            {"tower_activation_group": 128},
            {"tower_activation_group": _WHOLE_ROW},
            {"tower_precision": "bf16"},
            {"tower_precision": "bf16", "tower_weights": "unquantised"},
        ],
        [
            {"activation_group": 64},
            {"activation_group": _WHOLE_ROW},
            {"precision": "bf16"},
            {"kv_type": "f16"},
        ],
    )


def graphs(model: str = MODEL) -> Path:
    """The folder of the export. It is made once."""
    folder = _FOLDER / model.replace("/", "--")
    if not folder.exists():
        _FOLDER.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=_FOLDER) as scratch:
            draft = Path(scratch, "draft")
            subprocess.run(_command("export", model, draft), env=_ENV, check=True)
            draft.rename(folder)
    return folder


class OpenVino:
    """It takes as many threads as torch does. Tiles and embeddings cross a pipe."""

    def __init__(self, settings: Settings) -> None:
        command = _command("serve", graphs(), json.dumps(settings), torch.get_num_threads())
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=_ENV)
        self.version: str = self._call("version")
        self.computed_tokens = 0

    def encode(self, tiles: np.ndarray) -> np.ndarray:
        return self._call("encode", tiles)

    def answer(self, embeddings: np.ndarray, rounds: Rounds) -> list[list[int]]:
        replies, self.computed_tokens = self._call("answer", embeddings, rounds)
        return replies

    def decode_s(self, prefix: Sequence[int], calls: Sequence[Call]) -> float:
        return self._call("decode_s", prefix, calls)

    def close(self) -> None:
        self._process.communicate()

    def _call(self, method: str, *arguments: object) -> Any:
        assert self._process.stdin
        assert self._process.stdout
        try:
            pickle.dump((method, arguments), self._process.stdin)
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)
        except (BrokenPipeError, EOFError):
            raise RuntimeError("OpenVINO has stopped; its error is above") from None


def _command(*arguments: object) -> list[str]:
    script = Path(__file__).with_name("openvino_model.py")
    # Without -P, this file would shadow the package of its name.
    return [os.environ["MAGUS_OPENVINO"], "-P", *map(str, (script, *arguments))]
