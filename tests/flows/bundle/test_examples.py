"""A README's code is put together from real files."""

import ast
from pathlib import Path

import pytest

from flows.toolchains.example_code import joined, part_of
from support.steps import REPO

EXAMPLES = sorted((REPO / "scripts").rglob("examples/*.py"))


@pytest.mark.parametrize("file", EXAMPLES, ids=lambda file: f"{file.parts[-3]}/{file.stem}")
def test_each_part_is_code_that_needs_nothing_of_ours(file):
    code = part_of(file)
    assert ast.parse(code).body and "flows" not in code and "edgeproof" not in code


def test_parts_are_joined_with_their_settings_and_a_name_stays_text():
    Path("a.py").write_text('"""Doc."""\nimport json\nNAME = "x"\nquoted = json.dumps(NAME)\n')
    Path("b.py").write_text("from flows.examples.a import quoted\nimport json\nanswer = [quoted]\n")
    code = joined([part_of(Path("a.py"), NAME="\n```'"), part_of(Path("b.py"))])
    exec(code, names := {})
    assert names["answer"] == ['"\\n```\'"']
    assert "`" not in code and code.count("import") == 1


def test_a_setting_that_a_part_lacks_is_an_error():
    with pytest.raises(AssertionError, match="no setting ABSENT"):
        part_of(EXAMPLES[0], ABSENT=1)
