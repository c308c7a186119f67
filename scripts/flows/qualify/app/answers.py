"""The README's code that goes from a sample to the answer of a task. `.GRAPH` stands for a graph's
suffix. Labels and prompts are read from files, so that none of them is ever code."""

from collections.abc import Sequence
from pathlib import Path

from edgeproof.compare.queries import THRESHOLD
from flows.models import tasks
from flows.models.generation import HIDDEN
from flows.models.parts import Part
from flows.models.pretrained import Pretrained
from flows.qualify.app.inputs import SAMPLE_TEXT

_TEXT = f'text = "{SAMPLE_TEXT}"\n'
_SAMPLES = {
    "text": f"{_TEXT}feed = read_text(text)\n",
    "pair": f'{_TEXT}feed = read_text("How is the ending?", text)\n',
    "masked": """import json
mask = json.load(open("tokenizer_config.json", encoding="utf-8"))["mask_token"]
feed = read_text(f"The film is {mask} at first.")
""",
    "image": 'picture = Image.open("sample.png")\nfeed = read_picture(picture)\n',
    "audio": 'sound = soundfile.read("sample.wav", dtype="float32")[0]\nfeed = read_sound(sound)\n',
}
_RUN = 'outputs = load("graph.GRAPH")(feed)\n'
_LABELS = 'import json\nlabels = json.load(open("labels.json", encoding="utf-8"))\n'
_DECODER = """from tokenizers import Tokenizer
decode = Tokenizer.from_file("tokenizer.json").decode
"""
_DECODER_BY_LIBRARY = """from transformers import AutoTokenizer
decode = lambda ids: AutoTokenizer.from_pretrained(".").decode(ids, skip_special_tokens=True)
"""
_SOFTMAX = """scores = np.exp(logits - logits.max(-1, keepdims=True))
scores /= scores.sum(-1, keepdims=True)
"""
_SIGMOID = "scores = 1 / (1 + np.exp(-logits))\n"
_LOGITS = 'logits = outputs["logits"][0]\n'
_BEST = "answer = {labels[n]: float(scores[n]) for n in np.argsort(-scores)[:5]}\n"
_NUMBER = 'answer = outputs["logits"][0].tolist()\n'
_DETECTIONS = f"""centres, sides = np.split(outputs["pred_boxes"][0], 2, axis=1)
corners = np.hstack([centres - sides / 2, centres + sides / 2]) * (picture.size * 2)
answer = [
    dict(label=labels[kind], score=float(scores[query, kind]), box=corners[query].tolist())
    for query, kind in np.argwhere(scores > {THRESHOLD})
]
"""
_BY_TASK = {
    tasks.EMBEDDING.name: """# The pooling is inside the graph.
answer = outputs["sentence_embedding"][0].tolist()
""",
    "reranking": _NUMBER,
    "regression": _NUMBER,
    "multi-label classification": _LABELS + _LOGITS + _SIGMOID + _BEST,
    "token classification": f"""{_LABELS}real = feed["attention_mask"][0] == 1
answer = [labels[n] for n in outputs["logits"][0][real].argmax(-1)]  # one for each token
""",
    "question answering": """DECODER
start = outputs["start_logits"][0].argmax()
end = start + outputs["end_logits"][0][start:].argmax()
answer = decode(feed["input_ids"][0][start : end + 1].tolist())
""",
    "masked words": """DECODER
place = list(feed["input_ids"][0]).index(MASK_ID)
answer = decode([int(outputs["logits"][0, place].argmax())])
""",
    "speech recognition": """from itertools import groupby
spelled = [int(n) for n, _ in groupby(outputs["logits"][0].argmax(-1)) if n != BLANK]
""",
    tasks.SEGMENTATION.name: f"""{_LABELS}{_LOGITS}smoothly = Image.Resampling.BILINEAR
maps = [np.asarray(Image.fromarray(one).resize(picture.size, smoothly)) for one in logits]
answer = np.argmax(maps, axis=0)  # for each pixel, the number of its label
""",
    tasks.DEPTH.name: """answer = outputs["predicted_depth"][0]  # at the size that the graph saw
""",
}
# ZoeDepth's processor adds a mirrored border, which is no part of the picture.
_DEPTH_WITH_A_BORDER = """across, down = (int(np.sqrt(side / 2) * 3) for side in picture.size)
with_border = picture.width + 2 * across, picture.height + 2 * down
depth = Image.fromarray(outputs["predicted_depth"][0]).resize(with_border, Image.Resampling.BICUBIC)
answer = np.asarray(depth)[down : down + picture.height, across : across + picture.width]
"""
_PICKS = """texts = ["a photo of a cat", "a colourful drawing", "a page of text"]
see, read = load("image.GRAPH"), load("text.GRAPH")
vectors = np.array([read(read_text(text))["text_embeds"][0] for text in texts])
answer = dict(zip(texts, (vectors @ see(feed)["image_embeds"][0]).tolist()))  # cosines
"""
_GENERATE = """import json
DECODER
rules = json.load(open("generation.json"))
state, decoder = load("encoder.GRAPH")(feed), load("decoder.GRAPH")
{step}

ids = rules["start"][0][:1]
for allowed in rules["start"][1:]:  # such as the language
    ids.append(allowed[next_logits(ids)[allowed].argmax()])
for count in range(rules["max_new_tokens"]):
    logits = next_logits(ids)
    logits[rules.get("ruled_out" if count else "ruled_out_first", [])] = -np.inf
    ids.append(int(logits.argmax()))
    if ids[-1] in rules["stop"]:
        break
else:
    print(f"The answer is cut, as it has reached the limit of {{len(ids)}} tokens.")
answer = decode(ids).strip()
"""
_WITH_A_CACHE = """for name in [name for name in state if name.startswith("cross.")]:
    state[name.replace("cross", "past_key_values")] = np.zeros({shape}, np.float32)


def next_logits(ids):
    outputs = decoder(dict(state, decoder_input_ids=np.array([ids[-1:]], np.int64)))
    state.update({{name.replace("present", "past_key_values"): x for name, x in outputs.items()}})
    return outputs["logits"][0, -1]
"""
_WITH_NO_CACHE = """state["encoder_hidden_states"] = state["last_hidden_state"]
state["attention_mask"] = state.get("encoder_attention_mask")


def next_logits(ids):
    padded = np.array([(ids + ids[-1:] * {width})[:{width}]], np.int64)
    return decoder(dict(state, decoder_input_ids=padded))["logits"][0, len(ids) - 1].copy()
"""


def code(model: Pretrained, parts: Sequence[Part], app: Path) -> str:
    task, kind = model.task, model.medium or "text"
    if task.needs_pairs or task.name in ("reranking", "pair classification"):
        kind = "pair"
    sample = _SAMPLES["masked" if task.name == "masked words" else kind]
    body = _of_two_graphs(parts) if len(parts) > 1 else _RUN + _answer(model, parts[0])
    decoder = _DECODER if (app / "tokenizer.json").is_file() else _DECODER_BY_LIBRARY
    body = body.replace("DECODER\n", decoder)
    return f"{sample}{body}print(answer)\n"


def _answer(model: Pretrained, part: Part) -> str:
    task, labels = model.task, model.label_names
    if task is tasks.DETECTION:
        shares = "axis=None" not in (part.meanings or {})["logits"]
        scores = (
            f"{_SOFTMAX}scores = scores[:, :-1]  # the last is no object\n" if shares else _SIGMOID
        )
        return _LABELS + _LOGITS + scores + _DETECTIONS
    if task.labels == "class":
        return _LABELS + _LOGITS + (_SOFTMAX if len(labels) > 1 else _SIGMOID) + _BEST
    if (
        task is tasks.DEPTH
        and "ZoeDepth" in type(model.processor).__name__
        and model.processor.do_pad
    ):
        return _DEPTH_WITH_A_BORDER
    body = _BY_TASK.get(task.name, "answer = outputs\n")
    if "BLANK" in body:
        words = f'{_LABELS}answer = "".join(labels[n] for n in spelled).strip()\n'
        body += words if labels else "answer = spelled\n"
        return body.replace("BLANK", str(int(model.model.config.pad_token_id)))
    if "MASK_ID" in body:
        return body.replace("MASK_ID", str(int(model.tokenizer.mask_token_id)))
    return body


def _of_two_graphs(parts: Sequence[Part]) -> str:
    if parts[0].name == "image":
        return _PICKS
    example = parts[1].feeds.example
    if HIDDEN in (parts[0].meanings or {}):
        step = _WITH_NO_CACHE.format(width=example["decoder_input_ids"].shape[1])
    else:
        _, heads, _, size = example["past_key_values.0.key"].shape
        step = _WITH_A_CACHE.format(shape=(1, heads, 0, size))
    return _GENERATE.format(step=step)
