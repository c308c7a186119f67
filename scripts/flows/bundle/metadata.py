"""A manifest's `metadata` on one graph. Bundling writes it, and verifying derives it again."""

from collections.abc import Mapping
from typing import Any

from edgeproof.backends.registry import backend_of
from edgeproof.graphs import Graph, Tensor
from edgeproof.graphs.precision import PRECISIONS
from flows.bundle.claims import UNKNOWN, Claims, ScoreClaims
from flows.bundle.evidence import Evidence

_BESIDE_A_RUNTIME = ("onnxruntime-genai",)
_OF_THE_WHOLE = (
    "transcripts", "same_transcripts", "word_error_rate", "utterance_ms", "picks", "same_picks",
)  # fmt: skip


def validation(evidence: Evidence, graph: Graph) -> dict[str, Any]:
    """What it is and what it has passed, as claims and in words."""
    claims = Claims.of(evidence)
    return {
        "target": evidence.target,
        **(_head_in_words(evidence, graph) if claims.head else _in_words(evidence, graph, claims)),
        "validation": claims.in_words(),
        "claims": claims.as_json(),
    }


def _in_words(evidence: Evidence, graph: Graph, claims: Claims) -> dict[str, Any]:
    layout = f"{_shapes(graph.inputs)} -> {_shapes(graph.outputs)}"
    if claims.decoder:
        layout = "token ids and a KV cache -> logits and the cache"
    return {
        "precision": evidence.text("precision") or UNKNOWN,
        "precision_source": claims.precision_source,
        "weights": graph.precision,
        "layout": layout,
    }


def _head_in_words(evidence: Evidence, graph: Graph) -> dict[str, Any]:
    recipe, inputs, outputs = evidence.text("recipe"), _shapes(graph.inputs), _shapes(graph.outputs)
    is_a16w8 = "uint16" in graph.weights and "int8" in graph.weights
    return {
        "precision": f"{'A16W8 QDQ' if is_a16w8 else graph.precision}, FP32 I/O",
        "layout": f"{inputs} pre-final-norm input -> {outputs} logits",
        "exporter": f"edgeproof export_head.py, {recipe} recipe" if recipe else UNKNOWN,
        "calibration": evidence.text("quantization") or UNKNOWN,
    }


def _shapes(tensors: Mapping[str, Tensor]) -> str:
    return ", ".join(f"[{','.join(map(str, t.shape or ()))}]" for t in tensors.values())


def interface(graph: Graph) -> dict[str, Any]:
    """How an application calls it."""
    return {
        "inputs": [_described(name, tensor) for name, tensor in graph.inputs.items()],
        "outputs": [_described(name, tensor) for name, tensor in graph.outputs.items()],
        "operator_domains": graph.domains,
    }


def _described(name: str, tensor: Tensor) -> dict[str, Any]:
    described: dict[str, Any] = {"name": name, "dtype": tensor.dtype, "shape": tensor.shape}
    if tensor.quantization:
        described["scale"], described["zero_point"] = tensor.quantization
    return described


def making(evidence: Evidence, graph: Graph) -> dict[str, Any]:
    """How it was quantized, and the runtime and the sizes at which it passed."""
    sizes, stream = (evidence.document.get(key) for key in ("sizes", "stream"))
    float_layers = evidence.document.get("float_layers")
    return {
        "runtime": _runtime(evidence, graph),
        "recipe": evidence.text("recipe"),
        "float_layers": _float_matrices(graph) if float_layers is None else float_layers,
        "sizes": sizes if isinstance(sizes, dict) else {},
        "state": stream.get("state") if isinstance(stream, dict) else {},
    }


def _runtime(evidence: Evidence, graph: Graph) -> dict[str, Any]:
    packages = (evidence.block.get("env") or {}).get("packages") or {}
    plain = backend_of(graph).package
    builds = [name for name in packages if name.startswith(plain) and name not in _BESIDE_A_RUNTIME]
    name = max(builds, key=len, default=plain)  # a vendor's build has the longer name
    return {"name": name, "version": packages.get(name) or evidence.text("onnxruntime_version")}


def _float_matrices(graph: Graph) -> list[str]:
    """Of a quantized graph that we did not make."""
    if not PRECISIONS[graph.inferred_precision].quantizes:
        return []
    return [
        constant.name
        for constant in graph.constants
        if "float" in constant.dtype and not constant.quantizer and _is_a_matrix(constant.shape)
    ]


def _is_a_matrix(shape: tuple[int, ...]) -> bool:
    return sum(size > 1 for size in shape) > 1


def of_the_whole(report: dict[str, Any]) -> dict[str, Any]:
    """Of two graphs together."""
    score = ScoreClaims.of(report)
    figures = {key: report[key] for key in _OF_THE_WHOLE if key in report}
    return figures | (score.as_json() if score else {})
