"""The names of the classes. They are read from a file, so that none is ever code."""

import json
from pathlib import Path

labels = json.loads(Path("labels.json").read_bytes())
