# Turns what the user typed into words that are safe in a shell.

# What is typed on the command line is taken to the letter, `$` included. The environment never is.
get = $(if $(findstring command,$(origin $(1))),$(value $(1)),$(if $(filter file,$(origin $(1))),$($(1))))
arg = $(call quote,$(call get,$(1)))
opt = $(if $(call get,$(2)),$(1)=$(call arg,$(2)))
is_typed = $(findstring command,$(origin $(1)))
typed := $(foreach name,$(.VARIABLES),$(if $(call is_typed,$(name)),$(name)))
# Make would expand them as it exports them, and so run a `$(shell ...)` in a file's name.
$(foreach name,$(typed),$(eval unexport $(name)))

# $(--flag) is that flag with its variable's value, or nothing if the variable is empty.
--baseline = $(call opt,--baseline,BASELINE)
--context = $(call opt,--context,CONTEXT) $(call opt,--steps,STEPS)
--deadline-s = $(call opt,--deadline-s,DEADLINE)
--format = $(call opt,--format,FORMAT)
--goal = $(call opt,--goal,GOAL)
--graph = $(call opt,--graph,GRAPH)
--inputs = $(call opt,--inputs,INPUTS) $(--text-column)
--length = $(call opt,--length,L)
--model = $(call opt,--model,MODEL)
--name = $(call opt,--name,NAME)
--pack = $(call opt,--pack,PACK)
--precision = $(call opt,--precision,PRECISION)
--provider = $(call opt,--provider,PROVIDER)
--options = $(call opt,--provider-options,PROVIDER_OPTIONS) $(call opt,--session-options,SESSION_OPTIONS)
--fp16-on-cpu = $(if $(filter-out 0,$(call get,FP16_ON_CPU)),--fp16-on-cpu)
--sign-key = $(call opt,--sign-key,SIGN_KEY)
--public-key = $(call opt,--public-key,PUBLIC_KEY)
--recipe = $(call opt,--recipe,RECIPE)
--records = $(call opt,--records,RECORDS) $(--text-column)
--reference = $(call opt,--reference,REFERENCE)
--runtime = $(call opt,--runtime,RUNTIME)
--source = $(call opt,--source,ENCODER_SOURCE)
--text-column = $(call opt,--text-column,TEXT_COLUMN)
--texts = $(call opt,--texts,TEXTS) $(--text-column)
--threads = $(call opt,--threads,THREADS)
--tokenizer = $(call opt,--tokenizer,TOKENIZER)
--trace = $(or $(call opt,--trace,TRACE),--sample)
listed = $(if $(call get,$(2)),$(1) $(foreach word,$(call get,$(2)),$(call quote,$(word))))
--variant = $(call listed,--variant,VARIANT)
--int8-recipe = $(call listed,--int8-recipe,INT8_RECIPE)
--max-drop = $(call opt,--max-drop,MAX_DROP)
--emulate = $(call opt,--emulate,EMULATE)
--expect-cells = $(addprefix --expect-cells=,$(filter-out 0,$(words $(filter --cell --cell=%,$(args)))))
# Where a script has a default of its own, these reach it only if they are typed or changed.
--precision-if-given = $(if $(call is_typed,PRECISION)$(filter-out fp32,$(call get,PRECISION)),$(--precision))
--length-if-given = $(if $(call is_typed,L),$(--length))
args = $(call get,ARGS)

model = $(call quote,$(or $(call get,MODEL),$(default_model)))
# A source's folder under results/. It is asked for once in each rule.
folder = $(if $(folder_$@),,$(eval folder_$@ := $$(shell $$(here)/name_folder.py $$($(1)) $$(--name))))$(call \
    quote,$(or $(folder_$@),$(error there is no folder for the results)))
--the-model = --model=$(model)
name = $(call folder,--the-model)
graph_name = $(call folder,--graph)

has_graph = $(if $(call get,GRAPH),yes)
is_tflite = $(filter %.tflite %.TFLITE %.litertlm %.LITERTLM,$(lastword $(call get,GRAPH)))
runtime = $(if $(is_tflite),litert,onnx)
decode_runtime = $(if $(has_graph),$(runtime),$(filter litert onnx,$(or $(call get,RUNTIME),litert)))
decode_precision = $(if $(--precision-if-given),$(call arg,PRECISION),int8)
variants = $(filter fp32 fp16 int8,$(or $(call get,VARIANT),fp32 fp16 int8))
refuse_bad_runtime = $(if $(filter 1,$(words $(decode_runtime))),,$(error RUNTIME must be litert or onnx))
refuse_bad_variant = $(if $(filter-out fp32 fp16 int8,$(call get,VARIANT)),$(error VARIANT must be fp32, fp16 or int8))

# The extras that a target needs. Only `onnx` itself can build the copy of an fp16 graph that rounds.
records_a_model = $(if $(--reference),,qualify $(if $(is_tflite),litert-engine))
provider_extra = $(if $(call get,$(check_on)_HOST),,$(filter qnn,$(call get,PROVIDER)))
graph_extras = $(if $(is_tflite),litert,$(if $(--precision-if-given),onnx-tools,onnx)) $(records_a_model) \
    $(provider_extra) $(if $(--max-drop),scores)
sign_extra = $(if $(--sign-key)$(--public-key),sign)
replay_extras = $(if $(filter --run,$(args))$(--provider)$(--emulate),onnx litert)
