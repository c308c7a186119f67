"""Greedy generation, by the rules of the model's own library."""

import json
from pathlib import Path

import numpy as np

from flows.bundle.examples.decode_ids import decode
from flows.bundle.examples.step_with_cache import next_logits

rules = json.loads(Path("generation.json").read_bytes())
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
    print(f"The answer is cut, as it has reached the limit of {len(ids)} tokens.")
answer = decode(ids).strip()
