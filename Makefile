# Orders the steps and holds the host variables. Written for GNU Make 3.81, which macOS ships.
# Every target is phony: a step skips finished work itself, by content.

quote = '$(subst ','\'',$(1))'
KIT := $(shell dirname $(call quote,$(strip $(MAKEFILE_LIST))))

# `=`, not `?=`: short names leak in from the environment.
L = 1024
PRECISION = fp32
MODEL =
RECORDS =
THREADS =
DEADLINE =
PACK = 1
GRAPH =
REFERENCE =
BASELINE =
PROVIDER =
TARGET =
VARIANT = fp32 fp16 int8
TEXTS =
ENCODER_SOURCE =
RECIPE =
BUNDLE =
TRACE =
FORMAT =
TOKENIZER =
ARGS =
PYTHON =
CLUSTER =
SSH_CONFIG =
# The prefixes of the hosts that run the checks and the placement probes.
CHECK_ON = MAC
PROBE_ON = NPU
-include local.mk

# What is typed on the command line is taken to the letter, `$` included.
get = $(if $(findstring command,$(origin $(1))),$(value $(1)),$(if $(filter file,$(origin $(1))),$($(1))))
arg = $(call quote,$(call get,$(1)))
opt = $(if $(call get,$(2)),$(1)=$(call arg,$(2)))

python = $(if $(call get,PYTHON),$(call arg,PYTHON),$(call quote,$(KIT)/.venv/bin/python))
script = $(call quote,$(KIT)/scripts/$(1).py)
setup = $(if $(call get,PYTHON),@:,@python3 $(call script,setup_venv) $(1) $(if $(call get,CLUSTER),cluster))
here = @$(python) $(call script,$(1))
host = --host=$(call arg,$(1)_HOST) $(call opt,--python,$(1)_PYTHON) $(call opt,--dir,$(1)_DIR) \
    $(call opt,--ssh-config,SSH_CONFIG)
on = $(if $(call get,$(1)_HOST),$(call here,run_remote) $(call host,$(1)) -- $(2).py,$(call here,$(2)))
check = $(call on,$(CHECK_ON),$(1)) $(call opt,--cluster,CLUSTER) $(call opt,--threads,THREADS) \
    $(if $(call get,$(CHECK_ON)_HOST),$(call opt,--threads,$(CHECK_ON)_THREADS))
provider = $(or $(call opt,--provider,PROVIDER),$(call opt,--provider,TARGET))
probe = $(call on,$(PROBE_ON),probe_placement) $(provider) $(call opt,--ep-dir,$(PROBE_ON)_EP_DIR)
accelerator_asked = $(call get,$(PROBE_ON)_HOST)$(call get,$(PROBE_ON)_EP_DIR)$(provider)
# The probe and locate infer the precision, unless it is typed or is not the default.
claimed = $(if $(findstring command,$(origin PRECISION))$(filter-out fp32,$(PRECISION)),$(call opt,--precision,PRECISION))
cpu_will_do = $(if $(accelerator_asked),,--cpu-if-no-npu)
# The folder into which a host's reports come back.
fetched = results$(if $(call get,$(1)_HOST),/$(call get,$(1)_HOST))

model = $(call quote,$(or $(call get,MODEL),$(default_model)))
name = $(shell basename -- $(model))
default_model = HuggingFaceTB/SmolLM2-135M-Instruct
in_folder = $(call quote,results/$(name)$(1))

.DEFAULT_GOAL = help
# Tests and benchmarks start Make again, and must not inherit ARGS= or any other variable.
MAKEOVERRIDES =
.NOTPARALLEL:
.PHONY: help cpu-check check onnx-check encoder-check head npu-probe bundle verify fixtures \
    locate report doctor test test-slow lint bench clean

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / {printf "%-14s %s\n", $$1, $$2}' $(call quote,$(KIT)/Makefile)

row_graph = $(call quote,cache/graphs/$(name)/row_L$(L)_$(PRECISION).tflite)
cpu-check: ## Qualify a language model on LiteRT: [L=1024 MODEL= RECORDS= PRECISION= DEADLINE= PACK=0]
	$(call setup,litert-export)
	$(call here,export_row) --model=$(model) --length=$(call arg,L) --precision=$(call arg,PRECISION) --preflight
	$(call here,record_rows) --model=$(model) --length=$(call arg,L) $(call opt,--records,RECORDS)
	$(call here,export_row) --model=$(model) --length=$(call arg,L) --precision=$(call arg,PRECISION) \
	    --output=$(row_graph)
	$(call check,check_row) --tflite=$(row_graph) --model=$(model) --precision=$(call arg,PRECISION) \
	    --pack=$(call arg,PACK) $(call opt,--deadline-s,DEADLINE) $(ARGS)

check: ## Compare any graph with its reference: GRAPH= REFERENCE= [PRECISION= PROVIDER=]
	$(call setup,$(if $(findstring .tflite,$(call get,GRAPH)),litert,onnx))
	$(call check,check_graph) $(call opt,--graph,GRAPH) $(call opt,--reference,REFERENCE) \
	    --precision=$(call arg,PRECISION) --report=$(call quote,results/check_$(PRECISION).json) \
	    $(call opt,--provider,PROVIDER) $(call opt,--deadline-s,DEADLINE) $(ARGS)

variant = $(if $(filter $(1),$(VARIANT)),$(2))
onnx-check: default_model = distilbert/distilbert-base-uncased-finetuned-sst-2-english
onnx-check: ## Export a text classifier to ONNX and check each variant: [MODEL= VARIANT= TEXTS=]
	$(if $(filter-out fp32 fp16 int8,$(or $(VARIANT),none)),$(error VARIANT must be fp32, fp16 or int8))
	$(call setup,onnx-export)
	$(call here,export_classifier) --model=$(model) --root=$(call in_folder) $(call opt,--texts,TEXTS)
	$(call variant,fp32,$(call check,check_variant) fp32 --root=$(call in_folder))
	$(call variant,fp16,$(call check,check_variant) fp16 --root=$(call in_folder))
	$(call variant,int8,$(call here,quantize_graph) --root=$(call in_folder) \
	    --graph=$(call in_folder,/onnx/model.onnx) --output=$(call in_folder,/onnx/model_int8.onnx) \
	    --search=$(call in_folder,/validation/search.npz) \
	    --held-out=$(call in_folder,/validation/reference.npz) \
	    --report=$(call in_folder,/validation/quantize.json))
	$(call variant,int8,$(call check,check_variant) int8 --root=$(call in_folder))

encoder-check: default_model = microsoft/resnet-50
encoder-check: ## Export a fixed-shape image encoder and check it: [MODEL= ENCODER_SOURCE=]
	$(call setup,onnx-export)
	$(call here,export_encoder) --encoder=$(model) $(call opt,--source,ENCODER_SOURCE) \
	    --output=$(call in_folder,/encoder.onnx) --fixtures=$(call in_folder,/encoder_fixtures.npz) \
	    --report=$(call in_folder,/encoder_report.json)
	$(if $(accelerator_asked),$(probe) \
	    --graph=$(call in_folder,/encoder.onnx) --reference=$(call in_folder,/encoder_fixtures.npz) \
	    --report=$(call in_folder,/encoder_placement.json) $(ARGS))

head: ## Export an A16W8 output head, and no more: [MODEL= RECIPE= TEXTS=]
	$(call setup,onnx-export)
	$(call here,capture_activations) --model=$(model) --output-dir=$(call in_folder,/head) $(call opt,--texts,TEXTS)
	$(call here,export_head) --model=$(model) --output=$(call in_folder,/head/head.onnx) \
	    --calibration=$(call in_folder,/head/calibration.npz) \
	    --held-out=$(call in_folder,/head/held_out.npz) $(call opt,--recipe,RECIPE)

probe_head = $(probe) --graph=$(call in_folder,/head/head.onnx) \
    --activations=$(call in_folder,/head/held_out.npz) --report=$(call in_folder,/head/$(1).json)

npu-probe: $(if $(call get,GRAPH),,head) ## Prove where the head, or GRAPH= with REFERENCE=, runs: [PROVIDER= PRECISION= NPU_EP_DIR=]
	$(call setup,onnx)
	$(if $(call get,GRAPH),$(probe) $(call opt,--graph,GRAPH) $(call opt,--reference,REFERENCE) \
	    $(claimed) --report=results/placement.json,$(call probe_head,placement)) $(ARGS)

bundle: head ## Export an A16W8 output head, probe it and bundle it: [MODEL= RECIPE= TARGET=]
	$(call probe_head,validation) $(cpu_will_do) $(ARGS)
	$(call here,bundle_head) --graph=$(call in_folder,/head/head.onnx) \
	    --validation-report=$(call quote,$(call fetched,$(PROBE_ON))/$(name)/head/validation.json) \
	    --activations=$(call in_folder,/head/held_out.npz) --output-dir=$(call in_folder,/bundle) \
	    $(provider) $(cpu_will_do)

verify: ## Verify a bundle against its manifest: [BUNDLE=]
	$(call setup,)
	$(call here,verify_bundle) $(if $(call get,BUNDLE),$(call arg,BUNDLE),$(call in_folder,/bundle)) $(ARGS)

frontier = --private-root=cache/frontier $(call opt,--tokenizer,TOKENIZER)
cells = $(words $(filter --cell --cell=%,$(ARGS)))
fixtures: ## Prepare prompt-free Frontier fixtures in results/frontier: [TRACE= FORMAT= TOKENIZER=]
	$(call setup,fixtures)
	@rm -f results/frontier/manifest.json
	$(call here,plan_pilot) $(frontier) $(if $(call get,TRACE),$(call opt,--trace,TRACE),--sample) \
	    $(call opt,--format,FORMAT) $(ARGS)
	$(call here,prepare_fixtures) $(frontier) --pilot-manifest=cache/frontier/pilot_manifest.json \
	    --source-windows=cache/frontier/source_windows.json --source-window-id=w0 \
	    --output=results/frontier --public-manifest=results/frontier/manifest.json \
	    $(if $(filter-out 0,$(cells)),--expect-cells=$(cells))

locate: ## Name the node or layer at fault: GRAPH= [BASELINE= REFERENCE=]; alone, for the failed row check
	$(call setup,$(if $(call get,BASELINE)$(findstring .onnx,$(call get,GRAPH)),onnx-tools,litert))
	$(call here,locate_fault) $(call opt,--graph,GRAPH) $(call opt,--baseline,BASELINE) \
	    $(call opt,--reference,REFERENCE) $(call opt,--model,MODEL) --report=results/locate.json \
	    $(claimed) $(ARGS)

report: ## Show every result on one page, as JUnit XML and as a Markdown table
	$(call setup,report)
	$(call here,render_report) $(ARGS)

prefixes = $(foreach p,$(patsubst %_HOST,%,$(filter %_HOST,$(.VARIABLES))),$(if $(call get,$(p)_HOST),$(p)))
inspect = $(python) $(call script,inspect_host) $(call host,$(1)) $(call opt,--ep-dir,$(1)_EP_DIR) >/dev/null
doctor: ## Show what can run on this machine and on each configured host
	$(call setup,)
	$(call here,inspect_host) $(if $(call get,$(PROBE_ON)_HOST),,$(call opt,--ep-dir,$(PROBE_ON)_EP_DIR)) >/dev/null
	@code=0; $(foreach p,$(sort $(prefixes)),$(call inspect,$(p)) || code=2;) exit $$code

test: ## Run the quick tests
	$(call setup,dev)
	$(python) -m pytest -n 2 -m 'not slow' $(ARGS)

test-slow: ## Run the slow tests: real models, each family's export, the browser, PowerShell
	$(call setup,dev)
	$(python) -m pytest -m slow $(ARGS)

lint: ## Run ruff on all code, and mypy on the source
	$(call setup,dev)
	$(python) -m ruff check .
	$(python) -m ruff format --check .
	$(python) -m mypy

bench: ## Measure each speed and memory target beside its peer
	$(call setup,dev)
	$(python) tests/benchmarks/run.py $(ARGS)

clean: ## Delete graphs, finished rows and logs; results/ and ref/ stay
	rm -rf cache logs
