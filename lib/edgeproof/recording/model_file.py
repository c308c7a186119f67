"""What a recorder keeps of a module beside its reference: its weights, and traces of it."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from edgeproof.storage import safetensors

TRACES = "edgeproof:traces"


def model_file(reference: Path) -> Path:
    return reference.with_name(f"{reference.stem}.model.safetensors")


def write_model_file(module: Any, path: Path, traces: dict[str, Any]) -> None:
    tensors = dict(_float_tensors(module))

    def values(name: str) -> np.ndarray:
        return np.asarray(tensors[name].detach().float().cpu().numpy())

    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    safetensors.write(path, shapes, values, {TRACES: json.dumps(traces)})


def read_traces(path: Path) -> dict[str, Any]:
    return dict(json.loads(safetensors.read_metadata(path).get(TRACES, "{}")))


def _float_tensors(module: Any) -> Iterator[tuple[str, Any]]:
    """With each batch norm's epsilon, without which its fold into a matrix is not exact."""
    for name, tensor in [*module.named_parameters(), *module.named_buffers()]:
        if tensor.is_floating_point() and not tensor.is_sparse and not tensor.is_meta:
            yield name, tensor
        owner = module.get_submodule(name.rpartition(".")[0])
        if name.endswith("running_var") and hasattr(owner, "eps"):
            yield name.removesuffix("running_var") + "eps", tensor.float().new_tensor([owner.eps])
    # A spectral norm or a pruning mask computes the weight that a converter stores.
    for name, owner in module.named_modules():
        weight = getattr(owner, "weight", None)
        is_stored = "weight" in dict(owner.named_parameters(recurse=False))
        if not is_stored and hasattr(weight, "is_floating_point") and weight.is_floating_point():  # type: ignore[union-attr]
            yield f"{name}.weight".lstrip("."), weight
