"""Answer a question with onnxruntime-genai."""

import json

import onnxruntime_genai as genai

CONTEXT = 1024
CHATS = True

model = genai.Model(".")
tokenizer = genai.Tokenizer(model)
text = "What is the capital of France?"
if CHATS:
    chat = json.dumps([{"role": "user", "content": text}])
    text = tokenizer.apply_chat_template(chat, add_generation_prompt=True)
tokenizer.update_options(add_special_tokens=json.dumps(not CHATS))
ids = tokenizer.encode(text)

settings = genai.GeneratorParams(model)
settings.set_search_options(
    do_sample=False, num_beams=1, repetition_penalty=1.0, max_length=CONTEXT
)
generator = genai.Generator(model, settings)
generator.append_tokens(ids)
while not generator.is_done():
    generator.generate_next_token()
answer = tokenizer.decode(generator.get_sequence(0)[len(ids) :])
