# The workflow: each target is a list of commands. mk/quoting.mk makes flags such as $(--graph) of
# the variables, and mk/hosts.mk says where a script runs. Written for GNU Make 3.81, as in macOS.
# Every target is phony: a step skips finished work itself, by content.

quote = '$(subst ','\'',$(1))'
KIT := $(shell dirname $(call quote,$(strip $(MAKEFILE_LIST))))

# `=`, not `?=`: short names leak in from the environment.
L = 1024
PRECISION = fp32
MODEL =
RECORDS =
RUNTIME =
INPUTS =
GOAL = speed
INT8_RECIPE =
MAX_DROP =
TUNED =
INTEGER_ONLY =
SIZES =
STATE =
EMULATE =
CONTEXT =
STEPS =
THREADS =
NAME =
DEADLINE =
PACK = 1
GRAPH =
REFERENCE =
BASELINE =
PROVIDER =
PROVIDER_OPTIONS =
SESSION_OPTIONS =
FP16_ON_CPU =
TARGET =
VARIANT =
TEXTS =
TEXT_COLUMN =
ENCODER_SOURCE =
RECIPE =
BUNDLE =
SIGN_KEY =
PUBLIC_KEY =
TRACE =
FORMAT =
TOKENIZER =
ARGS =
PYTHON =
on_windows = $(filter Windows_NT,$(OS))
SETUP_PYTHON = $(if $(on_windows),py,python3)
CLUSTER =
SSH_CONFIG =
# The prefixes of the hosts that run the checks and the placement probes.
CHECK_ON = MAC
PROBE_ON = NPU
-include local.mk

mk := $(shell printf %s $(call quote,$(KIT)/mk) | sed 's/[][ *?]/\\&/g')
include $(mk)/quoting.mk $(mk)/hosts.mk

.DEFAULT_GOAL = help
# Tests and benchmarks start Make again, and must not inherit ARGS= or any other variable.
MAKEOVERRIDES =
# Advice is given in the words of the command that was typed, which may be `edgeproof`.
export EDGEPROOF_TYPED ?= make
.NOTPARALLEL:
.SILENT:
.PHONY: help qualify cpu-check decode-check check onnx-check encoder-check head npu-probe bundle verify fixtures \
    quantize locate report doctor test test-slow test-long lint bench trim clean \
    classifier classifier-fp32 classifier-fp16 classifier-int8 probe-head probe-graph \
    decode-export bundle-head bundle-probed bundle-checked ready

default_model = HuggingFaceTB/SmolLM2-135M-Instruct
out = results/$(name)
processor = $(--provider) $(--check-ep-dir) $(--options) $(--emulate)
on_provider = $(processor) $(--fp16-on-cpu)
on_target = $(--target) $(--ep-dir) $(--options) $(--fp16-on-cpu)

help: ## List the targets
	awk -F ':.*## ' '/^[a-z0-9-]+:.*## / {printf "%-14s %s\n", $$1, $$2}' $(scripts)/../Makefile

# Before any work, a variable that the target does not read is refused.
qualify cpu-check decode-check decode-export check classifier encoder-check head probe-graph bundle-probed \
    bundle-checked quantize verify fixtures locate report doctor test test-slow test-long lint bench trim clean: ready
ready:
	$(install)
	$(here)/check_variables.py --targets $(MAKECMDGOALS) --typed $(foreach word,$(typed),$(call quote,$(word))) \
	    --set $(if $(has_graph),GRAPH) $(if $(--reference),REFERENCE) --hosts $(call arg,CHECK_ON) $(call arg,PROBE_ON)

qualify: ## Take any model to verified bundles: MODEL= [RUNTIME=onnx|litert VARIANT= INPUTS= MAX_DROP= PROVIDER= EMULATE=]
	$(install) qualify $(if $(filter litert,$(call get,RUNTIME)),litert-decode) $(sign_extra) $(provider_extra)
	$(here)/qualify_model.py $(--model) $(--name) $(--runtime) $(--inputs) $(--goal) $(--length-if-given) \
	    $(--threads) $(--variant) $(--max-drop) $(--int8-recipe) $(--integer-only) $(--unseen) $(on_provider) $(--sign-key) $(--its-host) $(args) >/dev/null

quantize: ## Quantize a graph of your own: GRAPH= MODEL= or REFERENCE= [PRECISION=int8 INPUTS= MAX_DROP= GOAL=]
	$(install) $(if $(is_tflite),litert-export,quantize) $(records_a_model) $(provider_extra)
	$(here)/quantize_graph.py $(--graph) $(--model) $(--reference) $(--name) $(--inputs) $(--precision-if-given) \
	    $(--goal) $(--max-drop) $(--int8-recipe) $(--integer-only) $(--unseen) $(--threads) $(processor) $(args)

prefill_graph = cache/graphs/$(name)/row_L$(call arg,L)_$(call arg,PRECISION).tflite
prefill_reference = references/$(name)/L$(call arg,L)
the_prefill = --model=$(model) $(--length) $(--precision) --output=$(prefill_graph)
cpu-check: ## Qualify a language model on LiteRT: [L=1024 MODEL= RECORDS= PRECISION= DEADLINE= PACK=0]
	$(install) litert-export
	$(here)/export_row.py $(the_prefill) --preflight $(--records) $(--checked-elsewhere)
	$(here)/record_rows.py --model=$(model) $(--length) $(--records) --keep-in=$(prefill_reference)
	$(here)/export_row.py $(the_prefill) --reference=$(prefill_reference)
	$(check_host)/check_row.py --tflite=$(prefill_graph) --reference=$(prefill_reference) \
	    --model=$(model) $(--precision) $(--pack) $(--deadline-s) $(--emulate) $(--workers) $(args)

decode_folder = cache/graphs/$(name)/decode_$(decode_runtime)_$(decode_precision)
decoder = $(or $(--graph),--graph=$(decode_folder)$(if $(filter litert,$(decode_runtime)),/model.litertlm))
the_reference = $(decoder) --model=$(model) $(--name) $(--records) $(--context)
decode-check: $(if $(has_graph),,decode-export) ## Qualify a language model with its KV cache: [MODEL= RUNTIME=litert|onnx PRECISION=int8 GRAPH= RECORDS=]
	$(install) $(decode_runtime)-decode
	$(here)/record_decode.py $(the_reference)
	$(check_host)/check_decode.py $(the_reference) $(on_provider) $(--max-drop) $(--tuned) $(--deadline-s) $(--workers) \
	    $(if $(has_graph),$(--precision-if-given),--precision=$(decode_precision)) $(args)
decode-export:
	$(refuse_bad_runtime)
	$(install) $(decode_runtime)-decode
	$(here)/export_decode.py --model=$(model) $(--name) --runtime=$(decode_runtime) $(--length) \
	    --precision=$(decode_precision) --output-dir=$(decode_folder) $(--records)

the_check = $(--graph) $(--model) $(--reference) $(--name) $(--inputs) $(--context) $(--precision-if-given) \
    $(--max-drop) $(--integer-only) $(--tuned) $(--unseen) $(on_provider) $(--workers)
check: ## Compare any graph with its model: GRAPH= MODEL= or REFERENCE= [INPUTS= PRECISION= PROVIDER= EMULATE=]
	$(install) $(graph_extras)
	$(check_host)/check_graph.py $(the_check) $(--deadline-s) $(args)

onnx-check: default_model = distilbert/distilbert-base-uncased-finetuned-sst-2-english
onnx-check: classifier $(addprefix classifier-,$(sort $(filter fp32,$(variants))) $(sort $(filter-out fp32,$(variants)))) ## Export a text classifier to ONNX and check each variant: [MODEL= VARIANT= TEXTS= GOAL= INT8_RECIPE=]
classifier:
	$(refuse_bad_variant)
	$(install) onnx-export
	$(here)/export_classifier.py --model=$(model) --root=$(out) $(--texts) $(--fp16-on-cpu)
classifier-fp32 classifier-fp16: classifier-%:
	$(check_host)/check_variant.py $* --root=$(out) $(--fp16-on-cpu) $(--workers)
classifier-int8:
	$(here)/quantize_graph.py --root=$(out) --graph=$(out)/onnx/model.onnx \
	    --search=$(out)/validation/search.npz --held-out=$(out)/validation/reference.npz \
	    --output=$(out)/onnx/model_int8.onnx --report=$(out)/validation/quantize.json $(--goal) \
	    $(--int8-recipe) $(--threads)
	$(check_host)/check_variant.py int8 --root=$(out) $(--workers)

encoder-check: default_model = microsoft/resnet-50
encoder-check: ## Export a fixed-shape image encoder and check it: [MODEL= ENCODER_SOURCE=]
	$(install) onnx-export
	$(here)/export_encoder.py --encoder=$(model) $(--source) --output=$(out)/encoder.onnx \
	    --fixtures=$(out)/encoder_fixtures.npz --report=$(out)/encoder_report.json
ifneq ($(accelerator_asked),)
	$(probe_host)/probe_placement.py --graph=$(out)/encoder.onnx $(on_target) \
	    $(--precision-if-given) --reference=$(out)/encoder_fixtures.npz --report=$(out)/encoder_placement.json $(args)
endif

the_head = --graph=$(out)/head/head.onnx --activations=$(out)/head/held_out.npz
head: ## Export an A16W8 output head, and no more: [MODEL= RECIPE= TEXTS=]
	$(install) onnx-export
	$(here)/capture_activations.py --model=$(model) --output-dir=$(out)/head $(--texts)
	$(here)/export_head.py --model=$(model) --output=$(out)/head/head.onnx $(--recipe) \
	    --calibration=$(out)/head/calibration.npz --held-out=$(out)/head/held_out.npz

npu-probe: probe-$(if $(has_graph),graph,head) ## Prove where the head, or GRAPH= with REFERENCE=, runs: [PROVIDER= PRECISION= NPU_EP_DIR=]
probe-head: head
	$(probe_host)/probe_placement.py $(the_head) --model=$(model) $(on_target) \
	    --report=$(out)/head/placement.json $(args)
probe-graph:
	$(install) onnx-tools
	$(probe_host)/probe_placement.py $(--graph) $(--reference) $(--model) $(--precision-if-given) \
	    $(--tuned) $(--unseen) $(on_target) --report=results/$(graph_name)/placement.json $(args)

is_probed = $(if $(is_tflite)$(--emulate)$(--max-drop)$(--integer-only),,$(--reference))
bundle: bundle-$(if $(has_graph),$(if $(is_probed),probed,checked),head) ## Check a graph and bundle it, or else a model's A16W8 output head: [GRAPH= MODEL= REFERENCE= PRECISION= TARGET= SIGN_KEY=]
bundle-head: head
	$(install) $(sign_extra)
	$(probe_host)/probe_placement.py $(the_head) --model=$(model) $(on_target) $(--cpu-if-no-npu) \
	    --report=$(out)/head/validation.json $(args)
	$(here)/bundle_head.py $(the_head) $(--target) $(--cpu-if-no-npu) --output-dir=$(out)/bundle \
	    --validation-report=$(probe_results)/$(name)/head/validation.json $(--sign-key) >/dev/null
bundle-probed:
	$(install) onnx-tools $(sign_extra)
	$(probe_host)/probe_placement.py $(--graph) $(--reference) $(--model) $(--precision-if-given) \
	    $(--tuned) $(--unseen) $(on_target) $(--cpu-if-no-npu) --report=results/$(graph_name)/validation.json $(args)
	$(here)/bundle_head.py $(--graph) $(call opt,--activations,REFERENCE) $(--target) $(--cpu-if-no-npu) \
	    --validation-report=$(probe_results)/$(graph_name)/validation.json \
	    --output-dir=results/$(graph_name)/bundle $(--sign-key) >/dev/null
bundle-checked:
	$(install) $(graph_extras) $(sign_extra)
	$(check_host)/check_graph.py $(the_check) $(call opt,--inputs,RECORDS) \
	    --report=results/$(graph_name)/validation.json $(args)
	$(here)/bundle_head.py $(--graph) $(call opt,--activations,REFERENCE) $(or $(--target),--provider=cpu) \
	    --validation-report=$(check_results)/$(graph_name)/validation.json \
	    --output-dir=results/$(graph_name)/bundle $(--sign-key) >/dev/null

verify: ## Verify a bundle against its manifest: [BUNDLE= or GRAPH=] [MODEL= PUBLIC_KEY= ARGS=--run PROVIDER=]
	$(install) $(sign_extra) $(replay_extras) $(if $(--model),qualify)
	$(here)/verify_bundle.py $(if $(call get,BUNDLE),$(call arg,BUNDLE)) $(--graph) $(--model) $(--name) \
	    $(--public-key) $(--provider) $(--options) $(--emulate) $(args)

private = cache/frontier
fixtures: ## Prepare prompt-free Frontier fixtures in results/frontier: [TRACE= FORMAT= TOKENIZER=]
	$(install) fixtures
	rm -f results/frontier/manifest.json
	$(here)/plan_pilot.py --private-root=$(private) $(--tokenizer) $(--trace) $(--format) $(args)
	$(here)/prepare_fixtures.py --private-root=$(private) $(--tokenizer) $(--expect-cells) \
	    --pilot-manifest=$(private)/pilot_manifest.json \
	    --source-windows=$(private)/source_windows.json --source-window-id=w0 \
	    --output=results/frontier --public-manifest=results/frontier/manifest.json

locate: ## Name the node or layer at fault: GRAPH= [MODEL= REFERENCE= BASELINE= PROVIDER= EMULATE=]; alone, for a failed cpu-check
	$(install) $(if $(has_graph),$(if $(is_tflite),litert,onnx-tools) $(if $(--model),$(records_a_model)),litert)
	$(here)/locate_fault.py $(--graph) $(--model) $(--reference) $(--baseline) $(--name) $(--inputs) \
	    $(--precision-if-given) $(--unseen) $(processor) $(--threads) $(args)

report: ## Show every result on one page, as JUnit XML and as a Markdown table
	$(install) report
	$(here)/render_report.py $(args)

doctor: ## Show what can run on this machine and on each configured host
	$(here)/inspect_host.py $(--local-ep-dir) >/dev/null
	$(here)/trim_cache.py --dry-run >/dev/null
	$(inspect_each_host)

test: ## Run the quick tests
	$(install) dev
	$(python) -m pytest -n 2 --dist worksteal -m 'not slow' $(args)

test-slow: ## Run the slow tests: exports and their proofs, sshd, the browser, PowerShell, real providers
	$(install) dev
	$(python) -m pytest -n 2 --dist loadgroup -m 'slow and not long' $(args)

test-long: ## Run the tests that CI has no time for: the larger real models, and every family and task
	$(install) dev
	$(python) -m pytest -n 2 --dist loadgroup -m long $(args)

lint: ## Run ruff on all code, and mypy and import-linter on the source
	$(install) dev
	$(python) -m ruff check .
	$(python) -m ruff format --check .
	$(python) -m mypy
	PYTHONPATH=lib:scripts $(python) -c 'from importlinter.cli import lint_imports_command as lint; lint()' --no-cache

bench: ## Measure each speed and memory target beside its peer
	$(install) dev
	$(python) tests/benchmarks/run.py $(args)

trim: ## Remove from cache/ what no current report needs: [ARGS=--dry-run]
	$(here)/trim_cache.py $(args) >/dev/null

clean: ## Delete our graphs, stored results and logs; reports, references and your own files stay
	$(here)/trim_cache.py --all >/dev/null
