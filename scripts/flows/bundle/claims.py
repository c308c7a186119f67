"""What a manifest claims: fields taken from the evidence, and prose made of those fields alone.

Bundling writes them, and verifying derives them again. Nothing here needs NumPy.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from edgeproof.backends.onnx.profiles import CPU, NPU
from edgeproof.compare.limits import CLASSIFIER, FLAGS, PRECISIONS, Limits
from edgeproof.graphs import Graph, Tensor
from edgeproof.steps import unreal
from edgeproof.storage import strict_json
from flows.bundle.evidence import Evidence
from flows.bundle.folder import REPORT
from flows.head import gates

Claims = dict[str, Any]
_UNKNOWN = "not recorded"
_NAMED_CLASSES = 10
_BESIDE_A_RUNTIME = ("onnxruntime-genai",)
_OF_THE_RUN = ("device", "provider_options", "session_options")
_OF_A_SCORE = (
    "metric", "score", "reference_score", "drop", "drop_interval", "samples", "labelled",
)  # fmt: skip
_OF_THE_WHOLE = (
    "transcripts", "same_transcripts", "word_error_rate", "utterance_ms", "picks", "same_picks",
)  # fmt: skip


def metadata(evidence: Evidence, graph: Graph) -> dict[str, Any]:
    claims: Claims = {
        "target": evidence.target,
        "npu_placement_measured": evidence.target == NPU,
        "cases": evidence.cases,
    }
    claims |= {key: value for key in _OF_THE_RUN if (value := evidence.placement.get(key))}
    claims |= evidence.unreal | _score_claims(evidence.document)
    if isinstance(fp16 := evidence.document.get("fp16"), dict):
        claims["fp16_overflow_checked"] = fp16.get("rounded") is True
    inputs, outputs = _shapes(graph.inputs), _shapes(graph.outputs)
    if evidence.head_rows is None:
        # Only the probe infers a precision, and it has not always recorded whether it did.
        source = _UNKNOWN if evidence.block["step"] == "probe_placement" else "claimed"
        claims |= _gate_claims(evidence)
        if isinstance(proof := evidence.document.get("proof"), dict):
            claims |= {"proven": proof.get("proven") is True, "open": str(proof.get("open") or "")}
        claims["precision_source"] = evidence.text("precision_source") or source
        words = {
            "precision": evidence.text("precision") or _UNKNOWN,
            "precision_source": claims["precision_source"],
            "weights": graph.precision,
            "layout": f"{inputs} -> {outputs}",
        }
        if evidence.is_decoder:
            claims |= _decoder_claims(evidence.document, claims.get("changed_limits", {}))
            words["layout"] = "token ids and a KV cache -> logits and the cache"
    else:
        claims |= _head_claims(evidence, evidence.head_rows)
        recipe = evidence.text("recipe")
        a16w8 = all(kind in graph.weights for kind in ("uint16", "int8"))
        words = {
            "precision": f"{'A16W8 QDQ' if a16w8 else graph.precision}, FP32 I/O",
            "layout": f"{inputs} pre-final-norm input -> {outputs} logits",
            "exporter": f"edgeproof export_head.py, {recipe} recipe" if recipe else _UNKNOWN,
            "calibration": evidence.text("quantization") or _UNKNOWN,
        }
    return {"target": evidence.target, **words, "validation": _in_words(claims), "claims": claims}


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
    """How it was quantized, and the runtime on which it passed."""
    float_layers = evidence.document.get("float_layers")
    return {
        "runtime": _runtime(evidence, graph),
        "recipe": evidence.text("recipe"),
        "float_layers": _float_matrices(graph) if float_layers is None else float_layers,
    }


def _runtime(evidence: Evidence, graph: Graph) -> dict[str, Any]:
    packages = (evidence.block.get("env") or {}).get("packages") or {}
    plain = "onnxruntime" if graph.format == "onnx" else "ai-edge-litert"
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


def of_the_whole(report: dict[str, Any]) -> Claims:
    """Of two graphs together."""
    return {key: report[key] for key in _OF_THE_WHOLE if key in report} | _score_claims(report)


def _score_claims(report: dict[str, Any]) -> Claims:
    scores, gates = report.get("scores"), report.get("gates")
    if not (isinstance(scores, dict) and isinstance(gates, dict)):
        return {}
    claims = {"max_drop": gates.get("max_drop"), **{key: scores.get(key) for key in _OF_A_SCORE}}
    if "held_out" in scores:  # format 1 did not ask
        claims |= {"samples_held_out": scores["held_out"], "output": scores.get("output")}
        claims["lost_classes"] = scores.get("lost_classes") or []
    return claims


def score_in_words(claims: Claims) -> str:
    with suppress(KeyError, TypeError, ValueError):
        low, high = claims["drop_interval"]
        words = f"{claims['metric']} {claims['score']:.2f}"
        if claims.get("output"):
            words += f" in {claims['output']}"
        if claims["labelled"]:
            words += f" against PyTorch's {claims['reference_score']:.2f}"
        words += f", a drop of {claims['drop']:.2f} points (95% interval {low:.2f} to {high:.2f})"
        if claims["max_drop"]:
            words += f", within a budget of {claims['max_drop']:g}"
        samples = "held-out samples" if claims.get("samples_held_out", True) else "samples"
        words += f", on {claims['samples']} {samples}"
        if lost := [entry["class"] for entry in claims.get("lost_classes", ())]:
            words += f", but it loses most answers of class {', '.join(lost[:_NAMED_CLASSES])}"
        return words
    return ""


def qualified_for(target: str, marks: Mapping[str, Any]) -> str:
    if words := unreal.in_words(marks):
        return f"{words}; no real device has run it, and no time or memory was measured"
    if target == NPU:
        return "the AMD NPU (VitisAI)"
    if target == CPU:
        return "the CPU only; no NPU placement was measured"
    return f"the {target} provider only; no AMD NPU placement was measured"


def _head_claims(evidence: Evidence, rows: list[gates.Row]) -> Claims:
    return {
        "npu_node_events": evidence.document["npu_node_events"] if evidence.target == NPU else 0,
        "held_out": bool(evidence.block) and evidence.document.get("held_out") is True,
        "near_ties": len(gates.near_ties(rows)),
        "lowest_snr_db": gates.lowest_snr_db(rows)[0],
    }


def _decoder_claims(report: dict[str, Any], changed: dict[str, Any]) -> Claims:
    def stated(key: str, kind: type) -> Any:
        return strict_json.field(report, key, kind, REPORT)

    return {
        "context": stated("context", int),
        "engine": report.get("engine"),
        "not_checked": stated("not_checked", list),
        "changed_limits": {**changed, **stated("budget_given", dict)},
    }


def _gate_claims(evidence: Evidence) -> Claims:
    """Flags can loosen the gates, and a reader of the manifest should not have to find that out."""
    stated = evidence.document.get("gates")
    if not isinstance(stated, dict) or str(stated.get("precision")) not in PRECISIONS:
        return {}
    precision, given = stated["precision"], stated.get("given")
    if not isinstance(given, list):  # format 1 had fixed limits
        defaults = vars(CLASSIFIER[precision] if precision == "fp32" else Limits.of(precision))
        given = [name for name in FLAGS if stated.get(name) != defaults[name]]
    changed = {name: stated[name] for name in FLAGS if name in given and name in stated}
    return {"gates": precision, "changed_limits": changed}


def _in_words(claims: Claims) -> str:
    where, cases = qualified_for(claims["target"], claims), claims["cases"]
    text = f"{REPORT}; qualified for {where}"
    text += f"; device {claims['device']}" if claims["target"] != CPU and "device" in claims else ""
    text += "".join(f"; with its {key}" for key in _OF_THE_RUN[1:] if key in claims)
    text += "; not checked: fp16 overflow" if claims.get("fp16_overflow_checked") is False else ""
    if "lowest_snr_db" in claims:
        events, ties = claims["npu_node_events"], claims["near_ties"]
        text += f"; {events} NPU node events" if events else ""
        text += f"; {cases} rows, {'' if claims['held_out'] else 'not known to be '}held out"
        text += f"; {cases - ties} top-1 matches, {ties} near-ties"
        return f"{text}; lowest SNR {claims['lowest_snr_db']:.2f} dB; component only"
    text += f"; {cases} cases against their reference"
    text += f"; {claims['gates']} gates" if "gates" in claims else ""
    if claims["precision_source"] == "inferred":
        text += " (inferred from the graph: nobody claimed that precision)"
    changed = [f"{name} {limit}" for name, limit in claims.get("changed_limits", {}).items()]
    text += f", but {', '.join(changed)}" if changed else ""
    if "proven" in claims:
        text += (
            "; proven to be the model, rounded"
            if claims["proven"]
            else f"; not proven: {claims['open']}"
        )
    text += f"; {score}" if (score := score_in_words(claims)) else ""
    if "context" in claims:
        text += f"; KV cache to {claims['context']} tokens"
        text += "".join(f"; not checked: {part}" for part in claims["not_checked"])
    return text


def _shapes(tensors: Mapping[str, Tensor]) -> str:
    return ", ".join(f"[{','.join(map(str, t.shape or ()))}]" for t in tensors.values())
