"""Advice is in the words of the command that the user typed, and works when it is followed."""

import re
import shlex
import subprocess
import sys

import pytest

from edgeproof import advice
from support.graphs import random_values, table_graph, table_reference
from support.steps import REPO, last_line, run_make, run_script

MESSAGE = "Say TUNED=1, MAX_DROP= or --rename A=B; next: make locate GRAPH='a b' ARGS='--atol=1'"
COMMAND = [sys.executable, "-c", "import edgeproof.command as c; raise SystemExit(c.main())"]


@pytest.mark.parametrize(
    "typed, words",
    [
        (advice.MAKE, MESSAGE),
        (advice.COMMAND_WITH_VARIABLES, MESSAGE.replace("make", "edgeproof")),
        (
            advice.COMMAND_WITH_FLAGS,
            "Say --tuned, --max-drop or --rename A=B; "
            "next: edgeproof locate --graph 'a b' --atol=1",
        ),
    ],
)
def test_a_message_is_put_into_the_users_words(typed, words, monkeypatch):
    monkeypatch.setenv(advice.TYPED, typed)
    assert advice.in_the_users_words(MESSAGE) == words
    assert advice.in_the_users_words("to make sure of x/L=3") == "to make sure of x/L=3"


@pytest.fixture
def faulty_graph(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(REPO / "lib"))
    table_graph("g.onnx", y=random_values(4, 8))
    table_reference("r.npz", y=-random_values(4, 8))


@pytest.mark.parametrize(
    "words", ["GRAPH=g.onnx REFERENCE=r.npz", "--graph g.onnx --reference r.npz"]
)
@pytest.mark.parametrize("target", ["check", "bundle"])
def test_a_user_of_the_command_is_never_told_to_type_make(faulty_graph, target, words):
    said = subprocess.run([*COMMAND, target, *words.split()], capture_output=True, text=True).stderr
    assert "`make" not in said and "next: make" not in said
    if target == "check":
        advised = shlex.split(re.search("next: edgeproof (.*)", said)[1])
        assert advised[: 1 + len(words.split())] == ["locate", *words.split()]


def test_a_user_of_make_is_told_where_a_flag_goes(faulty_graph):
    table_reference("r.npz", z=random_values(4, 8))
    assert "ARGS='--rename" in run_make("check", "GRAPH=g.onnx", "REFERENCE=r.npz").stderr


def test_steps_are_refused_by_name_for_a_graph_with_no_cache(faulty_graph):
    result = run_script("check_graph.py", "--graph=g.onnx", "--reference=r.npz", "--steps=3")
    assert result.returncode == 2 and "has no KV cache" in last_line(result)
