"""Labels as users store them."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from edgeproof.errors import StepError
from flows.inputs import media_labels
from flows.inputs.classes import Classes
from flows.inputs.framing import Frame
from flows.inputs.media import MediaFolder
from flows.inputs.text_labels import labels_of
from flows.inputs.texts import read_texts
from flows.models.parts import Lazy
from support import vision

NAMES = ["NEGATIVE", "POSITIVE", "tench, Tinca tinca"]
CLASSES, COLOURS = Classes(NAMES), Classes(list(vision.COLOURS))


def labels_in(name, content, kind="class", names=NAMES):
    (path := Path(name)).write_text(content, encoding="utf-8")
    return [x.tolist() for x in labels_of(kind, read_texts(path), Classes(names), path)]


def read_column(cells, kind="class", names=NAMES):
    rows = "".join(f'text {n};"{cell}"\n' for n, cell in enumerate(cells))
    return labels_in("t.csv", f"text;label\n{rows}", kind, names)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", "text,label\na,1\nb,0"),
        ("t.csv", "\ufeffMy reviews\r\nLabel;Sentence\r\npositive;a\r\n\r\n Negative ;b\r\n"),
        ("t.tsv", "text\tclass\na\t1.0\nb\t0.0"),
        ("t.csv", "text;label\na;1,00\nb;0,00"),
        ("t.jsonl", '{"text": "a", "label": true}\n{"text": "b", "Target": false}'),
    ],
)
def test_a_label_is_a_name_or_a_number(name, content):
    assert labels_in(name, content, names=NAMES[:2]) == [1, 0]


@pytest.mark.parametrize(
    ("label", "cause"),
    [
        ("postive", "Did you mean POSITIVE"),
        ("3", "from 0 to 2"),
        ("-1", "no label '-1'"),
        ("0_1", "no label '0_1'"),
        ("", "has no label"),
        ("1", "'tench' is a name of the model's, but '1' .* is a class's number"),
    ],
)
def test_a_label_that_the_model_lacks_or_that_is_of_another_kind_is_an_error(label, cause):
    with pytest.raises(StepError, match=cause):
        read_column(["tench", label])


@pytest.mark.parametrize(
    "names, cells",
    [
        (["A", "A-", "a"], ["A", "A-", "a"]),
        (["A", "A-", "A+"], ["a", "a-", "a+"]),
        (["-1", "0", "1"], ["-1", "0", "1"]),
        (["-1", "0", "1"], ["\u22121.0", "0.0", "+1"]),
        (["1", "2", "3"], ["1", "2", "3"]),
        (["1", "2", "3"], ["0", "1", "2"]),
        (["1", "2", "3"], ["1.0", "02", "3,0"]),
        (["caf\u00e9", "ice cream", "x"], ["Cafe\u0301", "ice_cream", "X"]),
    ],
)
def test_a_file_is_read_in_the_one_way_that_fits_all_of_it(names, cells):
    assert read_column(cells, names=names) == [0, 1, 2]


def test_names_that_may_be_numbers_come_first_with_a_note():
    classes = Classes(["1", "2", "3"])
    assert classes.read([("1", ""), ("2", "")])("1") == 0 and classes.notes
    with pytest.raises(StepError, match="names throughout"):
        classes.read([("0", ""), ("3", "")])


@pytest.mark.parametrize(
    "name, content",
    [("t.csv", "text,label,Label\na,0,1"), ("t.jsonl", '{"text": "a", "label": 0, "Label": 1}')],
)
def test_two_columns_of_labels_are_refused(name, content):
    with pytest.raises(StepError, match="two .* are 'label'"):
        labels_in(name, content)


def test_a_column_that_is_not_read_is_known_by_its_heading():
    Path("t.csv").write_text("id,text,Sentiment\n1,a,positive")
    assert read_texts(Path("t.csv"))[0].unread == ("sentiment",)


@pytest.mark.parametrize("label", ['["tench", "negative"]', '"0; 2"', "[1, 0, 1]", '"[1. 0. 1.]"'])
def test_several_labels_are_listed_or_marked(label):
    content = f'{{"text": "a", "labels": {label}}}'
    assert labels_in("t.jsonl", content, "classes") == [[True, False, True]]


def test_lists_are_marks_only_if_all_of_them_are():
    assert read_column(["[0, 1]", "[0]"], "classes", "ab") == [[True, True], [True, False]]
    assert read_column(["[0, 1]", "[1, 1]"], "classes", "ab") == [[False, True], [True, True]]
    with pytest.raises(StepError, match="repeats a label"):
        read_column(["[1, 1]", "[0]"], "classes", "ab")


@pytest.mark.parametrize(
    "cells", [["0.5", "1,234.5"], ["0,5", "1.234,5"], ["0,500", "1234,500"], ["5e-1", "1234.5"]]
)
def test_numbers_are_read_in_the_notation_of_the_whole_file(cells):
    assert read_column(cells, "number") == [0.5, 1234.5]


@pytest.mark.parametrize("cells", [["1,234", "2"], ["0.5", "0,5"], ["5%", "2"], ["nan", "1"]])
def test_numbers_in_doubt_are_refused(cells):
    with pytest.raises(StepError, match="comma of|no number"):
        read_column(cells, "number")


def test_each_word_has_a_tag():
    record = {"tokens": ["a", "b"], "ner_tags": ["positive", "negative"]}
    assert labels_in("t.jsonl", json.dumps(record), "tags") == [[1, 0]]
    with pytest.raises(StepError, match="one for each word"):
        labels_in("t.jsonl", json.dumps({**record, "ner_tags": [1]}), "tags")


def read_folder(kind, classes=COLOURS, medium="image"):
    folder = MediaFolder(Path("in"), medium, 16000)
    label_of = media_labels.in_folder(kind, folder, classes, False)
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
    folder, found = read_folder("mask", Classes(list("abcd")))
    assert len(folder.files) == 3 and not folder.notes and all(mask.max() for mask in found)
    Image.new("RGB", (4, 4), "red").save("in/secret0_mask.png")
    with pytest.raises(StepError, match="holds colours"):
        read_folder("mask", Classes(list("abcd")))
    Path("in/secret0_mask.png").unlink()
    with pytest.raises(StepError, match=r"secret0\.png has no mask"):
        read_folder("mask")


@pytest.mark.parametrize(
    "folders, are_classes",
    [
        (["0", "2"], True),
        (["val/00", "val/01"], True),
        (["2024/00", "2024/02"], False),
        (["1", "2"], False),
    ],
)
def test_numbered_folders_are_classes_unless_they_may_be_dates_or_batches(folders, are_classes):
    for name in folders:
        Path("in", name).mkdir(parents=True)
        Image.new("RGB", (4, 4)).save(f"in/{name}/a.png")
    folder, found = read_folder("class")
    assert bool(found) == are_classes != bool(folder.notes)


def save_masks(*masks, size=(2, 1)):
    Path("in").mkdir(exist_ok=True)
    for n, mask in enumerate(masks):
        Image.new("RGB", size).save(f"in/{n}.png")
        Image.fromarray(np.uint8([mask])).save(f"in/{n}_mask.png")
    return [mask.ravel().tolist() for mask in read_folder("mask", Classes("ab"))[1]]


def test_255_is_a_class_in_all_masks_or_in_none():
    assert save_masks([0, 255], [255, 255]) == [[0, 1], [1, 1]]
    assert save_masks([0, 255], [1, 255]) == [[0, -1], [1, -1]]


def test_a_mask_of_other_proportions_than_its_picture_is_refused():
    with pytest.raises(StepError, match="labels a picture of 2 x 1"):
        save_masks([0, 1], [1, 0], size=(20, 40))


@pytest.mark.slow
def test_masks_and_boxes_are_cut_as_the_processor_cuts_the_picture():
    import transformers

    processor = transformers.MobileViTImageProcessor(size={"shortest_edge": 8}, crop_size=8)
    frame = Frame.of(processor, Image.new("RGB", (32, 16)))
    assert frame.mask(np.tile(np.arange(32), (16, 1)))[0].tolist() == list(range(8, 24))
    boxes = np.array([[1, 0, 0, 0, 0.5, 1], [2, 0, 0, 0, 0.2, 1]])
    assert frame.boxes(boxes).tolist() == [[1, 0, 0, 0, 0.5, 1]]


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
