"""A checkpoint whose decoder has random 4-bit weights, stored as GPTQ stores calibrated ones."""

import json
import re
import shutil
import zlib
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from magus_engines.weights.gptq import ONE_IN_EACH_NIBBLE

_INDEX_FILE = "model.safetensors.index.json"
_PROJECTION = re.compile(r"(thinker\.model\.layers\.\d+\.\w+\.\w+_proj)\.weight")
_CODE_DEVIATION = 4.6  # of a uniform number from 0 to 15


def save(source: Path, folder: Path, block: int, device: torch.device) -> Path:
    """A copy of a `random_omni` checkpoint, with the inputs shuffled as under `desc_act`."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    generator = torch.Generator(device).manual_seed(0)
    weight_map: dict[str, str] = {}
    for shard in sorted(source.glob("*.safetensors")):
        tensors: dict[str, Tensor] = {}
        for name, tensor in load_file(shard).items():
            if match := _PROJECTION.fullmatch(name):
                parts = _projection(match[1], tensor.shape, block, generator)
                tensors |= {f"{match[1]}.{part}": value.cpu() for part, value in parts.items()}
            else:
                tensors[name] = tensor
        save_file(tensors, folder / shard.name, {"format": "pt"})
        weight_map |= dict.fromkeys(tensors, shard.name)

    (folder / _INDEX_FILE).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    config = json.loads((source / "config.json").read_text())
    settings = {"quant_method": "gptq", "bits": 4, "group_size": block, "desc_act": True}
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return folder


def _projection(
    name: str, shape: torch.Size, block: int, generator: torch.Generator
) -> dict[str, Tensor]:
    (outputs, inputs), device = shape, generator.device

    def words(rows: int, columns: int) -> Tensor:
        empty = torch.empty(rows, columns, dtype=torch.int32, device=device)
        return empty.random_(-(2**31), 2**31, generator=generator)

    # Projections of one input have one order, since GPTQ sorts by that input's variances.
    input_name = re.sub(r"\.([qkv]|gate|up)_proj$", "", name)
    shuffler = torch.Generator().manual_seed(zlib.crc32(input_name.encode()))
    spread = 0.5 + torch.rand(inputs // block, outputs, generator=generator, device=device)
    # Zeros of 7 and 8, each stored less 1, so that the weights have a mean of 0.
    zeros = (words(inputs // block, outputs // 8) & ONE_IN_EACH_NIBBLE) + 6 * ONE_IN_EACH_NIBBLE
    return {
        "qweight": words(inputs // 8, outputs),
        "qzeros": zeros,
        "scales": (spread / _CODE_DEVIATION / inputs**0.5).half(),
        "g_idx": (torch.randperm(inputs, generator=shuffler) // block).int(),
    }
