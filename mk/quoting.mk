# Turns what the user typed into words that are safe in a shell.

# What is typed on the command line is taken to the letter, `$` included. The environment never is.
get = $(if $(findstring command,$(origin $(1))),$(value $(1)),$(if $(filter file,$(origin $(1))),$($(1))))
arg = $(call quote,$(call get,$(1)))
opt = $(if $(call get,$(2)),$(1)=$(call arg,$(2)))

# $(--flag) is that flag with its variable's value, or nothing if the variable is empty.
--baseline = $(call opt,--baseline,BASELINE)
--context = $(call opt,--context,CONTEXT)
--deadline-s = $(call opt,--deadline-s,DEADLINE)
--format = $(call opt,--format,FORMAT)
--graph = $(call opt,--graph,GRAPH)
--length = --length=$(call arg,L)
--pack = --pack=$(call arg,PACK)
--precision = --precision=$(call arg,PRECISION)
--provider = $(call opt,--provider,PROVIDER)
--recipe = $(call opt,--recipe,RECIPE)
--records = $(call opt,--records,RECORDS)
--reference = $(call opt,--reference,REFERENCE)
--source = $(call opt,--source,ENCODER_SOURCE)
--steps = $(call opt,--steps,STEPS)
--texts = $(call opt,--texts,TEXTS)
--tokenizer = $(call opt,--tokenizer,TOKENIZER)
--trace = $(or $(call opt,--trace,TRACE),--sample)
--expect-cells = $(addprefix --expect-cells=,$(filter-out 0,$(words $(filter --cell --cell=%,$(ARGS)))))
# The probe and locate infer the precision, unless it is typed or is not the default.
--precision-if-given = $(if $(findstring command,$(origin PRECISION))$(filter-out fp32,$(PRECISION)),$(--precision))
--model-if-given = $(call opt,--model,MODEL)

model = $(call quote,$(or $(call get,MODEL),$(default_model)))
precision = $(call arg,PRECISION)
length = $(call arg,L)
reference = $(call arg,REFERENCE)
# Folders are named after the model, or after GRAPH where that takes its place.
name = $(call quote,$(shell basename -- $(model)))
graph_name = $(call quote,$(shell basename -- $(call arg,GRAPH) | sed 's/\.[^.]*$$//'))
bundle = $(if $(call get,BUNDLE),$(call arg,BUNDLE),results/$(if $(has_graph),$(graph_name),$(name))/bundle)

has_graph = $(if $(call get,GRAPH),yes)
is_tflite = $(filter %.tflite %.TFLITE %.litertlm %.LITERTLM,$(lastword $(call get,GRAPH)))
runtime = $(if $(is_tflite),litert,onnx)
decode_runtime = $(if $(has_graph),$(runtime),$(filter litert onnx,$(call get,RUNTIME)))
decode_precision = $(if $(--precision-if-given),$(precision),int8)
refuse_bad_runtime = $(if $(filter 1,$(words $(decode_runtime))),,$(error RUNTIME must be litert or onnx))
locate_extra = $(if $(call get,BASELINE)$(findstring .onnx,$(call get,GRAPH)),onnx-tools,litert)
refuse_bad_variant = $(if $(filter-out fp32 fp16 int8,$(or $(VARIANT),none)),$(error VARIANT must be fp32, fp16 or int8))
