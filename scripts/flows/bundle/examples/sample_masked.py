"""A text with a masked word."""

import json
from pathlib import Path

from flows.bundle.examples.read_text import read_text

mask = json.loads(Path("tokenizer_config.json").read_bytes())["mask_token"]
feed = read_text(f"The film is {mask} at first.")
