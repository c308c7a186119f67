"""Locate the fault of a graph with a KV cache, in one prefill from an empty cache."""

from argparse import Namespace

import numpy as np

from edgeproof.backends.calls import Context, first_call
from edgeproof.backends.options import RunOptions
from edgeproof.backends.registry import read_decoder
from edgeproof.compare.limits import Limits
from edgeproof.console import chatter_to
from edgeproof.errors import StepError, require
from edgeproof.proof.proving import of_weights
from edgeproof.proof.replaying import parts_of_a_decoder
from edgeproof.proof.restoring import Weights, restore
from edgeproof.recording.recorder import Recorder
from edgeproof.steps.gates import Check
from edgeproof.steps.step import Step
from flows.locate.modules import compare_modules, name_weights
from flows.models.parts import as_module
from flows.sources import checkpoints
from flows.sources.loading import load_model

_TOKENS = 48


def locate_in_decoder(step: Step, flags: Namespace, threads: int) -> None:
    if not flags.model:
        raise StepError(f"{flags.graph} has a KV cache. Give its model, as MODEL=.")
    decoder, source = read_decoder(flags.graph), checkpoints.resolve(flags.model, step.root)
    graph, layout, proof = decoder.graph, decoder.layout, None
    step.subject["model"] = source.name
    step.fields.update(modules=[], culprits=[])
    hashes = [step.input(file).sha256 for file in graph.files]
    if graph.inferred_precision != "fp32":
        restored = restore(
            step.root, graph, hashes, Weights.of(graph.path, {}, source.weight_files)
        )
        graph, proof = restored.graph(graph), of_weights(restored)
    graph, count = next(
        parts_of_a_decoder(graph, layout, min(_TOKENS, decoder.positions or _TOKENS))
    )

    with chatter_to(step.log()):
        model = load_model(source, "AutoModelForCausalLM")
        tokens = np.random.default_rng(0).integers(
            model.get_input_embeddings().num_embeddings, size=count
        )
        module = as_module(lambda ids: {"logits": model(ids, use_cache=False).logits}, model)
        taps = Recorder(module).trace({"ids": require("torch", "torch").tensor(tokens)[None]})
        rows = model.get_input_embeddings()(require("torch", "torch").tensor(tokens)).numpy()
    feed = first_call(layout, graph, tokens, Context({}, dict(zip(tokens, rows, strict=True))))
    least_db = Limits.of(
        "fp16" if proof and restored.facts["unpaired"] else "fp32"
    ).min_rounding_snr_db
    told = compare_modules(step, graph, feed, taps, {}, [least_db], RunOptions(threads))
    told += name_weights(step, proof) if proof else []
    step.checks.append(Check("tensors_compared", len(taps), ">", 0))
    step.message_on_pass = "; ".join(told) or (
        f"nothing diverges in a prefill of {count} tokens; decode-check judges what follows it"
    )
