"""Real TensorRT engines, built and run."""

import pytest
import torch

from magus_engines.backends.tensorrt import unsupported_gpu
from magus_engines.placement import Placement, tensorrt_module_name
from tests.helpers.backend_checks import check_against_transformers

pytest.importorskip(tensorrt_module_name() or "tensorrt")
if obstacle := unsupported_gpu(torch.device("cuda")):
    pytest.skip(obstacle, allow_module_level=True)


@pytest.mark.parametrize("precision", ["bf16", "fp32", "fp16"])
def test_the_engines_match_transformers(precision, tmp_path):
    check_against_transformers(tmp_path, Placement.resolve("tensorrt", "cuda", precision))
