"""Answer a question with LiteRT-LM."""

import litert_lm

PACKAGE = "model.litertlm"
CONTEXT = 1024
CHATS = True

engine = litert_lm.Engine(PACKAGE, backend=litert_lm.Backend.CPU(), cache_dir=":nocache")
greedy = litert_lm.SamplerConfig(top_k=1, top_p=1.0, temperature=0.0)
settings = {"sampler_config": greedy, "max_output_tokens": CONTEXT}
text = "What is the capital of France?"
if CHATS:
    with engine.create_conversation(**settings) as conversation:
        reply = conversation.send_message({"role": "user", "content": text})
    answer = "".join(part["text"] for part in reply.get("content", []))
else:
    with engine.create_session(apply_prompt_template=False, **settings) as session:
        session.run_prefill([text])
        answer = "".join(session.run_decode().texts)
