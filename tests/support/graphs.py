"""Tiny ONNX graphs that give whatever output a test wants."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper


def value(name, dtype, shape=None):
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape
    )


def save_graph(path, nodes, inputs, outputs, weights=None, external=False):
    tensors = [numpy_helper.from_array(np.asarray(a), name) for name, a in (weights or {}).items()]
    graph = helper.make_graph(nodes, "test", inputs, outputs, tensors)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    data = path.with_name(path.name + ".data")
    data.unlink(missing_ok=True)
    onnx.save(model, path, save_as_external_data=external, location=data.name, size_threshold=0)
    return path


def table_graph(path, external=False, **tables):
    """`index` -> row `index` of each table, as the output of that name."""
    tables = {name: np.asarray(table) for name, table in tables.items()}
    return save_graph(
        path,
        [helper.make_node("Gather", [f"{name}.table", "index"], [name]) for name in tables],
        [value("index", np.int64, [])],
        [value(name, table.dtype) for name, table in tables.items()],
        {f"{name}.table": table for name, table in tables.items()},
        external,
    )


def table_reference(path, **tables):
    """The reference of `table_graph`: case `c<i>` expects row i of each table."""
    arrays = {}
    for name, table in tables.items():
        for index, row in enumerate(table):
            arrays.update({f"c{index}_index": np.int64(index), f"c{index}_{name}": row})
    np.savez(path, **arrays)
    return Path(path)


def random_values(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)
