"""Exporting a graph to ONNX. The precision is in the file, so all who load it run one model."""

import logging
import warnings
from pathlib import Path

import torch
from torch import nn

from magus_engines.layers.graph_spec import GraphSpec
from magus_engines.utils.thread_isolation import exporting

OPSET = 23  # the first with Attention and RMSNormalization


def export_onnx(spec: GraphSpec, module: nn.Module, path: Path) -> None:
    """Writes the graph to `path` and its weights beside it. The module is on the CPU."""
    example = {name: x.cpu() for name, x in spec.example().items()}
    dynamic_shapes = torch.export.ShapesCollection()
    for name, tensor in example.items():
        dynamic_shapes[tensor] = dict.fromkeys(spec.dynamic_axes[name], torch.export.Dim.DYNAMIC)

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with exporting(), warnings.catch_warnings(action="ignore"), torch.no_grad():
        args = tuple(example.values())
        program = torch.onnx.export(
            module.eval(),
            args,
            input_names=list(example),
            output_names=spec.outputs,
            dynamic_shapes=dynamic_shapes.dynamic_shapes(module, args),
            opset_version=OPSET,
            verbose=False,
        )
    assert program is not None
    program.rename_axes(
        {
            str(value.shape[axis]): axis_name
            for value in program.model.graph.inputs
            for axis, axis_name in spec.dynamic_axes[str(value.name)].items()
            if value.shape is not None
        }
    )
    program.save(path, external_data=True)
