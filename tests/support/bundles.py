"""Use a bundle as an application's developer would."""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

_ALONE = """import json, socket, sys
sys.modules.update(dict.fromkeys(["torch", "edgeproof", "transformers"]))
socket.socket.connect = None
exec(sys.stdin.read(), names := {})
print("\\n" + json.dumps(names["answer"], default=lambda array: array.tolist()))"""


def readme_answer(bundle):
    """Of its README's one block, in a copy, with no torch and no network."""
    with tempfile.TemporaryDirectory() as elsewhere:
        copy = shutil.copytree(bundle, Path(elsewhere, "bundle"))
        (code,) = re.findall(
            r"^```python\n(.*?)^```", (copy / "README.md").read_text("utf-8"), re.S | re.M
        )
        done = subprocess.run(
            [sys.executable, "-c", _ALONE], input=code, cwd=copy, stdout=subprocess.PIPE, text=True
        )
    assert done.returncode == 0
    return json.loads(done.stdout.splitlines()[-1])
