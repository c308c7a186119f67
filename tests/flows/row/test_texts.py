from pathlib import Path

import pytest

from edgeproof.errors import StepError
from flows.inputs.texts import Text, read_texts

EXPECTED = [Text("a", "Hello, wörld; bye"), Text("7", 'Say "hi"')]
SAVED = {
    "plain.csv": 'id,text\na,"Hello, wörld; bye"\n7,"Say ""hi"""\n',
    "excel.CSV": "\ufeffMy records;\r\n;\r\n ID ;Text\r\n"
    'a;"Hello, wörld; bye"\r\n;\r\n7;"Say ""hi"""',
    "sheet.tsv": 'sentence\tid\nHello, wörld; bye\ta\nSay "hi"\t7\n',
    "lines.jsonl": '\ufeff{"ID": "a", "Text": "Hello, wörld; bye"}\r\n\r\n'
    '{"id": 7, "text": "Say \\"hi\\""}',
    "list.json": '[{"id": "a", "prompt": "Hello, wörld; bye"}, '
    '{"id": 7, "prompt": "Say \\"hi\\""}]',
}
SAVED |= {f"{name}.txt": content for name, content in SAVED.items()}
SAVED["pandas.jsonl"] = SAVED["lines.jsonl"].replace('"ID"', '"score": NaN, "ID"')
REFUSED = {
    "empty.txt": (b"\n \n", "holds no text"),
    "latin.txt": ("wörld".encode("latin-1"), "not UTF-8"),
    "wide.txt": ("word".encode("utf-16-le"), "not UTF-8"),
    "twice.jsonl": (b'{"id": "a", "text": "x"}\n{"id": "A", "text": "y"}', "occurs twice"),
    "cut.jsonl": (b'{"text": "x"}\n{"text": "y', "line 2 is not valid JSON"),
    "other.jsonl": (b'{"body": "x"}', "line 1 has no text"),
    "data_row.csv": (b"question,kind\nWho?,name\nWhat is it?,text\nWhy?,why", "question, kind"),
    "data_row.tsv": (b"\tquestion\tkind\n\n0\tWhat?\ttext\n1\tWhy?\twhy", "question, kind"),
    "one_column.csv": (b"word\ncat\ntext\ndog\n", "its headings: word"),
    "table.txt": (b"question\tkind\nWho?\tname\n", "question, kind.*TEXT_COLUMN="),
    "no_text.jsonl": (b'{"text": "x"}\n{"id": 2, "text": " "}', "line 2: the text is empty"),
    "nan.jsonl": (b'{"text": NaN}', "has no text"),
    "joined.tsv": (b'text\tlabel\n"Never\t0\nshort\nagain"\t1\n', "joins several rows"),
    "unquoted.csv": (b"id,text\na,one, two\n", "line 2: 3 cells under 2"),
    "headless.csv": (b"a,one\n", "no header"),
    "open_quote.csv": (b'id,text\na,"one\nb,two\n', "unexpected end"),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_users_save_it_gives_the_same_texts(name):
    Path(name).write_bytes(SAVED[name].encode())
    assert read_texts(Path(name)) == EXPECTED


def test_lines_are_split_at_line_ends_only_and_named_by_their_place():
    Path("a.txt").write_bytes("one\u2028two\r\n\r\nthree\r\n".encode())
    assert read_texts(Path("a.txt")) == [Text("r0001", "one\u2028two"), Text("r0002", "three")]


@pytest.mark.parametrize("name", REFUSED)
def test_an_unclear_file_is_refused_with_its_cause(name):
    content, reason = REFUSED[name]
    Path(name).write_bytes(content)
    with pytest.raises(StepError, match=f"{name}.*{reason}"):
        read_texts(Path(name))


@pytest.mark.parametrize(
    "name, content, texts",
    [
        (
            "a.tsv",
            'text\tlabel\n"Never, he said\t0\nNo more"\t1\n',
            ['"Never, he said', 'No more"'],
        ),
        ("a.tsv", 'text\tlabel\n"Jaws" is fine\t1\n"Up"\t1\n', ['"Jaws" is fine', '"Up"']),
        ("a.tsv", 'text\tlabel\n"Say ""hi"""\t1\n"two\nlines"\t0\n', ['Say "hi"', "two\nlines"]),
        ("a.tsv", 'text\n"Jaws" is fine\n', ['"Jaws" is fine']),
        ("a.csv", "Reviews of May\n\ntext,label\nFine,1\n", ["Fine"]),
        (
            "a.txt",
            "Text, images and sound\nWho?\nWhy?\n",
            ["Text, images and sound", "Who?", "Why?"],
        ),
        ("a.txt", "[laughs] Fine\nGood [sic]\n", ["[laughs] Fine", "Good [sic]"]),
        ("a.txt", '["one", "two"]', ["one", "two"]),
    ],
)
def test_quotes_titles_and_prose_keep_their_meaning(name, content, texts):
    Path(name).write_text(content)
    assert [text.text for text in read_texts(Path(name))] == texts


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.csv", "My Question,kind\nWhat?,text\n"),
        ("a.jsonl", '{"my_question": "What?", "text": "no"}'),
    ],
)
def test_a_flag_names_the_column(name, content):
    Path(name).write_text(content)
    assert read_texts(Path(name), column="my question") == [Text("r0001", "What?")]
