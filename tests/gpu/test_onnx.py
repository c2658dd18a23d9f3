"""onnxruntime's CUDA provider, bound to torch's tensors."""

import pytest

from magus_engines.placement import Placement, has_onnx_gpu
from tests.helpers.backend_checks import check_against_transformers

if not has_onnx_gpu():  # it imports under the name of the CPU package
    pytest.skip("could not import 'onnxruntime_gpu'", allow_module_level=True)


@pytest.mark.parametrize("precision", ["fp16", "fp32", "int8"])
def test_the_engines_match_transformers(precision, tmp_path):
    check_against_transformers(tmp_path, Placement.resolve("onnx", "cuda", precision))
