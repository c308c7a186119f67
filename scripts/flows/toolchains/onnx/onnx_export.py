"""Trace a PyTorch module into an ONNX graph that can be shared."""

import re
from collections.abc import Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from edgeproof.errors import first_line, require
from flows.models.parts import Feeds
from flows.toolchains.onnx import files
from flows.toolchains.protocol import NotExported
from flows.toolchains.staging import staged

OPSET = 21
_CASES_FOR_SHAPES = 256
EXTRA = "onnx-export"


_MODULE_OF_A_NODE = "pkg.torch.onnx.name_scopes"


def export(
    module: Any,
    example: Mapping[str, Any],
    output_names: Sequence[str],
    dynamic_axes: Mapping[str, Mapping[int, str]],
    path: Path,
    optimize: bool = True,
    weights_apart: bool = False,
) -> None:
    """Trace `module`, which takes keywords, into a graph that holds no path of this machine."""
    torch = require("torch", EXTRA)
    require("onnxscript", EXTRA)

    class InOrder(torch.nn.Module):  # type: ignore[name-defined]
        def forward(self, tensors: Any) -> Any:
            return self.module(**dict(zip(example, tensors, strict=True)))

    (traced := InOrder()).module = module
    axes = [dict(dynamic_axes[name]) or None for name in example]
    try:
        program = torch.onnx.export(
            traced.eval(),
            (list(example.values()),),
            input_names=list(example),
            output_names=list(output_names),
            dynamic_shapes=(axes,) if any(axes) else None,
            opset_version=OPSET,
            dynamo=True,
            optimize=optimize,
        )
    except torch.onnx.OnnxExporterError as error:
        raise NotExported(
            f"torch cannot export this model ({first_line(error.__cause__ or error)}). "
            "Export it by other means, and give the graph to `make check`."
        ) from error
    # The exporter notes on every node the stack trace that made it. Only its module may stay.
    scopes = {node: node.metadata_props.get(_MODULE_OF_A_NODE) for node in program.model.graph}
    require("onnx_ir.passes.common", EXTRA).ClearMetadataAndDocStringPass()(program.model)
    for node, scope in scopes.items():
        if scope and (inner := re.findall(r"'module\.parts\.\d+\.([^']+)'", scope)):
            node.metadata_props["module"] = inner[-1]
    if weights_apart:
        with staged(path) as partial:
            program.save(partial, external_data=True)
    else:
        files.save(program.model_proto, path)


def halved(model: Any) -> Any:
    """A `ModelProto` of ours in fp16, with float32 inputs and outputs."""
    converter = require("onnxruntime.transformers.float16", EXTRA)
    # The exporter has typed every value already, and inference fails past 2 GiB.
    model = converter.convert_float_to_float16(model, keep_io_types=True, disable_shape_infer=True)
    # The converter appends its casts, out of order.
    require("onnxruntime.transformers.onnx_model", EXTRA).OnnxModel(model).topological_sort()
    return model


def varying_axes(feeds: Feeds) -> dict[str, dict[int, str]]:
    """Each axis whose size varies. Those that vary together share a name."""
    recorded = chain(feeds.search.values(), feeds.held_out.values())
    seen = chain([feeds.example], (case.feed for case in islice(recorded, _CASES_FOR_SHAPES)))
    cases = [{name: x.shape for name, x in feed.items()} for feed in seen]
    names: dict[tuple[int, ...], str] = {}
    axes: dict[str, dict[int, str]] = {name: {} for name in feeds.example}
    for name in axes:
        for axis, sizes in enumerate(zip(*(case[name] for case in cases), strict=True)):
            if len(set(sizes)) > 1:
                fresh = "length" if axis else "batch"
                fresh += f"_{len(names)}" if fresh in names.values() else ""
                axes[name][axis] = names.setdefault(sizes, fresh)
    return axes
