"""The manual's links lead somewhere, and its `sh` blocks run, with its `python` blocks as files."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from edgeproof.backends.options import FOLDER_VARIABLE, emulator_folder
from edgeproof.running import emulator
from support.steps import REPO, make_command

PAGES = [REPO / "README.md", *sorted((REPO / "docs").glob("*.md"))]
NOT_FROM_A_TEST = {"make cpu-check L=1024"}  # CI runs it itself
PROGRAMS = {
    "make": make_command(),
    "python": [sys.executable],
    "edgeproof": [
        sys.executable,
        "-c",
        "import edgeproof.command as c; raise SystemExit(c.main())",
    ],
}


def blocks(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (name, anchor)


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


@pytest.mark.sweep("tutorial", "ci.md")
@pytest.mark.slow
@pytest.mark.usefixtures("default_runs")
@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_the_commands_run(page, monkeypatch, tmp_path):
    if "empty folder" in page.read_text("utf-8"):
        monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(REPO / "lib"))
    monkeypatch.setenv(FOLDER_VARIABLE, str(folder := emulator_folder(REPO)))
    for language, code in blocks(page):
        if language == "python":  # its first line names its file
            Path(code.split()[1]).write_text(code, "utf-8")
            continue
        for line in code.splitlines():
            if shlex.join(words := shlex.split(line, comments=True)) in NOT_FROM_A_TEST:
                continue
            if "--emulate" in words and emulator.obstacle(folder):
                del words[words.index("--emulate") :]
            done = subprocess.run([*PROGRAMS.get(words[0], words[:1]), *words[1:]])
            assert bool(done.returncode) == line.endswith("# fails"), line
