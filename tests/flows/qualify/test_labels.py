"""Labels as users store them."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from edgeproof.errors import StepError
from flows.models import labels
from flows.models.media import MediaFolder
from flows.models.parts import Lazy
from flows.models.texts import read_texts
from support import vision

CLASSES = labels.Classes(["NEGATIVE", "POSITIVE", "tench, Tinca tinca"])
COLOURS = labels.Classes(list(vision.COLOURS))


def labels_in(name, content, kind="class"):
    (path := Path(name)).write_text(content, encoding="utf-8")
    return [labels.of_text(kind, text, CLASSES, path).tolist() for text in read_texts(path)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", "text,label\na,1\nb,0"),
        ("t.csv", "\ufeffMy reviews\r\nLabel;Sentence\r\npositive;a\r\n\r\n Negative ;b\r\n"),
        ("t.tsv", "text\tclass\na\t1.0\nb\t0.0"),
        ("t.jsonl", '{"text": "a", "label": true}\n{"text": "b", "Target": "NEGATIVE"}'),
    ],
)
def test_a_label_is_a_name_or_a_number(name, content):
    assert labels_in(name, content) == [1, 0]


@pytest.mark.parametrize(
    ("label", "cause"),
    [
        ("postive", "Did you mean POSITIVE"),
        ("3", "from 0 to 2"),
        ("-1", "no label '-1'"),
        ("", "has no label"),
    ],
)
def test_a_label_that_the_model_lacks_is_an_error(label, cause):
    with pytest.raises(StepError, match=cause):
        labels_in("t.csv", f"text,label\na,tench\nb,{label}")


def test_a_name_that_is_a_number_comes_before_a_place():
    assert labels.Classes(["1", "2", "3"]).find("1") == 0


@pytest.mark.parametrize("label", ['["tench", "negative"]', '"0; 2"', "[1, 0, 1]"])
def test_several_labels_are_listed_or_marked(label):
    content = f'{{"text": "a", "labels": {label}}}'
    assert labels_in("t.jsonl", content, "classes") == [[True, False, True]]


def test_each_word_has_a_tag():
    record = {"tokens": ["a", "b"], "ner_tags": [1, "negative"]}
    assert labels_in("t.jsonl", json.dumps(record), "tags") == [[1, 0]]
    with pytest.raises(StepError, match="one for each word"):
        labels_in("t.jsonl", json.dumps({**record, "ner_tags": [1]}), "tags")


def read_folder(kind, classes=COLOURS, medium="image"):
    folder = MediaFolder(Path("in"), medium, 16000)
    label_of = labels.in_folder(kind, folder, classes, False)
    return folder, label_of and list(map(label_of, folder.files))


def test_a_folder_names_the_class_of_its_pictures():
    vision.save_pictures("in", 8, "folders")
    folder, found = read_folder("class")
    assert [COLOURS.names[n] for n in found] == [path.parent.name for path in folder.files]
    folder, found = read_folder("class", CLASSES)
    assert found is None and "name no label of the model" in folder.notes[0]
    Path("in/red").rename("in/rouge")
    with pytest.raises(StepError, match="no label 'rouge'"):
        read_folder("class")


def test_masks_are_labels_and_no_pictures():
    vision.save_pictures("in", 3, "masks")
    folder, found = read_folder("mask", labels.Classes(list("abcd")))
    assert len(folder.files) == 3 and not folder.notes and all(mask.max() for mask in found)
    Image.new("RGB", (4, 4), "red").save("in/secret0_mask.png")
    with pytest.raises(StepError, match="holds colours"):
        read_folder("mask", labels.Classes(list("abcd")))
    Path("in/secret0_mask.png").unlink()
    with pytest.raises(StepError, match=r"secret0\.png has no mask"):
        read_folder("mask")


def test_coco_categories_are_found_by_name():
    vision.save_pictures("in", 3, "boxes")
    folder, found = read_folder("boxes")
    boxes = np.concatenate(found)
    assert (
        not folder.notes
        and boxes[:, 0].max() < 3
        and 0 <= boxes[:, 2:].min() < boxes[:, 2:].max() < 1
    )
    with pytest.raises(StepError, match="no label"):
        read_folder("boxes", CLASSES)


@pytest.mark.parametrize(
    "files",
    [
        {"a.txt": "\ufeffone two\r\n", "b.txt": "three"},
        {"19.trans.txt": "a one two\nb three\n"},
        {"transcription": "<s> one two </s> (a)\n<s> three </s> (b)"},
    ],
)
def test_transcripts_lie_beside_the_audio(files):
    Path("in").mkdir()
    for name, content in {"a.wav": "", "b.wav": "", **files}.items():
        Path("in", name).write_text(content, encoding="utf-8")
    folder, found = read_folder("transcript", medium="audio")
    assert list(map(str, found)) == ["one two", "three"] and not folder.notes


def test_one_case_is_made_at_a_time():
    made = []
    cases = Lazy("ab", lambda name: made.append(name) or name)
    assert not made and (cases["a"], cases["a"], *cases.values()) == tuple("aaab")
    assert made == ["a", "b"]
