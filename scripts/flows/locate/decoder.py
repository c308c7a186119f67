"""Locate the fault of a graph with a KV cache, in one prefill from an empty cache."""

from argparse import Namespace

import numpy as np

from edgeproof.backends.calls import Context, inputs_of_a_call
from edgeproof.backends.registry import read_decoder, read_graph
from edgeproof.console import chatter_to
from edgeproof.errors import StepError, require
from edgeproof.graphs import Graph
from edgeproof.graphs.kv_cache import Decoder, input_roles
from edgeproof.graphs.precision import PRECISIONS
from edgeproof.proof.proving import of_weights
from edgeproof.proof.restoring import Weights, restore
from edgeproof.recording.recorder import Recorder
from edgeproof.steps.gates import Check
from edgeproof.steps.step import Step
from edgeproof.storage.arrays import Arrays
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
    if PRECISIONS[graph.inferred_precision].quantizes:
        restored = restore(
            step.root, graph, hashes, Weights.of(graph.path, {}, source.weight_files)
        )
        graph, proof = restored.graph(graph), of_weights(restored)
    count = min(_TOKENS, decoder.positions or _TOKENS, layout.most_tokens or _TOKENS)
    if layout.prefills:
        signature, count = min(layout.prefills.items(), key=lambda entry: entry[1])
        graph = read_graph(graph.path, signature)
    elif layout.prefill_file:
        graph = read_graph(graph.path.with_name(layout.prefill_file))

    with chatter_to(step.log()):
        model = load_model(source, "AutoModelForCausalLM")
        tokens = np.random.default_rng(0).integers(
            model.get_input_embeddings().num_embeddings, size=count
        )
        module = as_module(lambda ids: {"logits": model(ids, use_cache=False).logits}, model)
        taps = Recorder(module).trace({"ids": require("torch", "torch").tensor(tokens)[None]})
        rows = model.get_input_embeddings()(require("torch", "torch").tensor(tokens)).numpy()
    feed = _first_call(decoder, graph, tokens, Context({}, dict(zip(tokens, rows, strict=True))))
    told = compare_modules(step, graph, feed, taps, {}, graph.inferred_precision, threads)
    told += name_weights(step, proof) if proof else []
    step.checks.append(Check("tensors_compared", len(taps), ">", 0))
    step.message_on_pass = "; ".join(told) or (
        f"nothing diverges in a prefill of {count} tokens; decode-check judges what follows it"
    )


def _first_call(decoder: Decoder, graph: Graph, tokens: np.ndarray, context: Context) -> Arrays:
    layout, inputs = decoder.layout, graph.inputs
    roles = input_roles(graph.path, inputs) if layout.prefill_file else layout.roles
    columns = np.arange(layout.slots or len(tokens))
    empty = {
        t.input: np.zeros(t.shape, inputs[t.input].dtype) for t in layout.cache if t.input in inputs
    }
    return empty | inputs_of_a_call(inputs, roles, context, tokens[None], 0, columns)
