"""Which variables each target reads. The Makefile says what it does with them."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

from edgeproof.console import say
from edgeproof.errors import StepError, nearest
from edgeproof.kit import KIT

VARIABLES = {
    "ARGS": "more flags for the target's main script",
    "BASELINE": "an ONNX graph of the same model that passes",
    "BUNDLE": "a bundle's folder",
    "CONTEXT": "for a decoder only: how many tokens of its KV cache are checked",
    "DEADLINE": "seconds after which no new case starts",
    "EMULATE": "an Arm CPU to run on under QEMU, such as cortex-a76",
    "ENCODER_SOURCE": "the folder of the Cosmos code",
    "FORMAT": "of the trace",
    "FP16_ON_CPU": "1 if the graph ships to a CPU, where fp16 does not overflow",
    "GOAL": "of a quantized graph: speed, memory or size",
    "GRAPH": "an .onnx or .tflite file",
    "INPUTS": "your own texts, or a folder of pictures or sounds",
    "INT8_RECIPE": "the recipe to use, in place of the search",
    "INTEGER_ONLY": "1 if no tensor may be a float, the inputs and outputs included",
    "L": "the fixed length, in tokens",
    "MAX_DROP": "points by which the task's score may drop",
    "MODEL": "a hub id, a folder, or FILE.py:FUNCTION",
    "NAME": "the folder under results/",
    "PACK": "0 runs each record alone",
    "PRECISION": "fp32, tf32, fp16, bf16, int8 or int4",
    "PROVIDER": "an ONNX execution provider, or LiteRT's gpu or npu",
    "PROVIDER_OPTIONS": "'KEY=VALUE ...'",
    "PUBLIC_KEY": "demand a signature by this key",
    "RECIPE": "of the output head: plain or whitened",
    "RECORDS": "your own texts or chats",
    "REFERENCE": "recorded inputs and outputs",
    "RUNTIME": "onnx or litert",
    "SESSION_OPTIONS": "'KEY=VALUE ...', for ONNX Runtime",
    "SIGN_KEY": "a private key to sign the bundle with",
    "SIZES": "the sizes that matter, as 'length=16..64 batch=1'",
    "STATE": "the outputs that are fed back, as 'h_out=h c_out=c', or none",
    "STEPS": "for a decoder only: how many tokens are decoded one at a time",
    "TARGET": "the provider to probe, if PROVIDER is not given",
    "TEXTS": "your own texts",
    "TEXT_COLUMN": "the column or key that holds the texts",
    "THREADS": "for the runtime and for PyTorch",
    "TOKENIZER": "a hub id or a folder",
    "TRACE": "a file of requests",
    "TUNED": "1 if a tool moved the weights on purpose, as GPTQ does",
    "VARIANT": "some of fp32, fp16, a16w8, int8 and int4",
}
_PROVIDER = "PROVIDER PROVIDER_OPTIONS SESSION_OPTIONS"
_PROBE = f"{_PROVIDER} TARGET FP16_ON_CPU ARGS"
_UNSEEN = "SIZES STATE"
_LOCATE = f"GRAPH MODEL INPUTS TEXT_COLUMN REFERENCE BASELINE NAME PRECISION {_UNSEEN}"
_HEAD = "MODEL NAME RECIPE TEXTS TEXT_COLUMN"
_CHECK = f"GRAPH MODEL NAME PRECISION {_PROVIDER} EMULATE MAX_DROP TUNED FP16_ON_CPU ARGS"
_SEARCH = f"INPUTS TEXT_COLUMN GOAL MAX_DROP INT8_RECIPE INTEGER_ONLY {_UNSEEN} {_PROVIDER} EMULATE"
_DECODE = f"{_CHECK} RECORDS TEXT_COLUMN CONTEXT STEPS"
# A target that does other work once GRAPH or REFERENCE is set has an entry for that too.
_READS = {
    "qualify": f"MODEL NAME RUNTIME VARIANT {_SEARCH} L FP16_ON_CPU SIGN_KEY ARGS",
    "quantize": f"GRAPH MODEL REFERENCE NAME PRECISION {_SEARCH} ARGS",
    "cpu-check": "MODEL NAME L RECORDS TEXT_COLUMN PRECISION DEADLINE PACK EMULATE ARGS",
    "decode-check": f"{_DECODE} RUNTIME L DEADLINE",
    "decode-check GRAPH": f"{_DECODE} DEADLINE",
    "check": f"{_CHECK} REFERENCE INPUTS TEXT_COLUMN CONTEXT STEPS DEADLINE INTEGER_ONLY {_UNSEEN}",
    "onnx-check": "MODEL NAME VARIANT TEXTS TEXT_COLUMN GOAL INT8_RECIPE FP16_ON_CPU",
    "encoder-check": f"MODEL NAME ENCODER_SOURCE PRECISION {_PROBE}",
    "head": _HEAD,
    "npu-probe": f"{_HEAD} {_PROBE} GRAPH",
    "npu-probe GRAPH": f"GRAPH REFERENCE MODEL NAME PRECISION TUNED {_UNSEEN} {_PROBE}",
    "bundle": f"{_HEAD} {_PROBE} GRAPH SIGN_KEY",
    "bundle GRAPH": f"{_DECODE} INPUTS REFERENCE INTEGER_ONLY {_UNSEEN} SIGN_KEY",
    "bundle GRAPH REFERENCE": f"{_CHECK} REFERENCE TARGET INTEGER_ONLY {_UNSEEN} SIGN_KEY",
    "verify": f"BUNDLE GRAPH MODEL NAME PUBLIC_KEY {_PROVIDER} EMULATE ARGS",
    "fixtures": "TRACE FORMAT TOKENIZER ARGS",
    "locate": f"{_LOCATE} {_PROVIDER} EMULATE ARGS",
    "doctor": "",
    "clean": "",
    **dict.fromkeys(("report", "test", "test-slow", "test-long", "bench", "trim"), "ARGS"),
    "lint": "",
}
_EVERYWHERE = (
    "THREADS", "PYTHON", "SETUP_PYTHON", "CLUSTER", "SSH_CONFIG", "CHECK_ON", "PROBE_ON", "OS",
    "SHELL",
)  # fmt: skip
_OF_A_HOST = re.compile(r"(\w+?)_(HOST|PYTHON|DIR|SETUP|THREADS|EP_DIR)")


def descriptions() -> dict[str, str]:
    """Of each target, from the Makefile."""
    return dict(re.findall(r"^([\w-]+):.*## (.*)", (KIT / "Makefile").read_text("utf-8"), re.M))


def read_by(target: str, are_set: Collection[str] | None = None) -> list[str]:
    """With no word on which `are_set`, all that it may read."""
    entries = [entry for entry in _READS if entry.split()[0] == target]
    if are_set is not None:
        entries = [entry for entry in entries if {*entry.split()[1:]} <= {*are_set}][-1:]
    return list(dict.fromkeys(name for entry in entries for name in _READS[entry].split()))


def _of_local_mk() -> list[str]:
    text = path.read_text("utf-8", "replace") if (path := Path("local.mk")).is_file() else ""
    return re.findall(r"^\s*(?:(?:export|override)\s+)*([\w.-]+)\s*[:?+]*=", text, re.M)


def refuse_unread(
    targets: Sequence[str], typed: Sequence[str], are_set: Collection[str], hosts: Collection[str]
) -> None:
    """`hosts` are the prefixes on which the checks and the probes run."""
    if not {*targets} <= _READS.keys():  # a part of a target, or a rule of local.mk
        return
    read = [name for target in targets for name in read_by(target, are_set)]
    accepted = [*read, *_EVERYWHERE, *_of_local_mk()]
    for name in (name for name in typed if name not in accepted):
        host = _OF_A_HOST.fullmatch(name)
        if host and (host[1] in (*hosts, "MAC", "NPU") or "doctor" in targets):
            continue
        if host and not nearest(host[1], hosts):
            say(f"note: nothing runs on the host of {name}, unless CHECK_ON={host[1]} is given")
            continue
        known = [*accepted, *(f"{prefix}_{host[2] if host else 'HOST'}" for prefix in hosts)]
        raise StepError(
            f"{' and '.join(targets)} does not read {name}.{nearest(name, known)} It reads "
            f"{', '.join(dict.fromkeys(read)) or 'no variable'}. A variable of the environment "
            "goes before the command."
        )
