"""A classifier's rows: their columns, their labels, and the classes that those make."""

import csv
import logging

import datasets
import pytest

import packtrain
from packtrain import UsageError
from packtrain.config.parsing import parse
from packtrain.data import preparation
from packtrain.engine.encoders import encoder_for
from packtrain.methods.classify.data import LabelledData
from packtrain.methods.classify.labels import MULTI, REGRESSION, SINGLE
from packtrain.methods.classify.options import ClassifyOptions
from packtrain.models.classes import Classes
from packtrain.models.hf.pretrained import Pretrained
from tests.support import encoders, tiny


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return Pretrained.open(str(encoders.save_model(tmp_path_factory.mktemp("bert"), "bert")))


@pytest.fixture
def read(bert):
    def read(rows, stored=None, **given):
        """The classes, and each source as it is prepared."""
        options = parse(ClassifyOptions, {"model": bert.name, "data": rows, "output_dir": "unused", **given})
        data = LabelledData(options)
        sources = data.open()
        model = data.model_to_train(bert.with_classes(stored) if stored else bert)
        data.load(*sources, encoder_for(model, options), 0)
        return model.classes, *data.prepared

    return read


def with_labels(*labels):
    return [{"text": f"the {tiny.WORDS[index % 10]}", "label": label} for index, label in enumerate(labels)]


def values_of(prepared):
    return [prepared.store.values(index) for index in range(len(prepared.store))]


def write_csv(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    return path


@pytest.mark.parametrize(
    ("labels", "classes", "values"),
    [
        (["007", "b", "10", "9", "a"], Classes(("9", "10", "007", "a", "b"), SINGLE), [(2,), (4,), (1,), (0,), (3,)]),
        ([1, 0, None, 1], Classes(("0", "1"), SINGLE), [(1,), (0,), (1,)]),
        ([True, False], Classes(("false", "true"), SINGLE), [(1,), (0,)]),
        ([1.0, 2.5, -1e-3], Classes(("value",), REGRESSION), [(1,), (2.5,), (-1e-3,)]),
        ([["b", "a"], [], ["it's"]], Classes(("a", "b", "it's"), MULTI), [(0, 1), (), (2,)]),
        ([[3, 1], [1]], Classes(("1", "3"), MULTI), [(0, 1), (0,)]),
        ([[0.0, 1.0, 1.0], [1.0, 0.0, 0.0]], Classes(("0", "1", "2"), MULTI), [(1, 2), (0,)]),
        ([[False, True, True], [True, False, False]], Classes(("0", "1", "2"), MULTI), [(1, 2), (0,)]),
    ],
)
def test_labels_are_the_same_from_every_kind_of_file(read, tmp_path, labels, classes, values):
    rows = with_labels(*labels)
    dataset = datasets.Dataset.from_list(rows)
    dataset.to_parquet(tmp_path / "rows.parquet")
    dataset.to_csv(tmp_path / "numpy.csv")  # lists lose their commas, and 1 beside a gap becomes 1.0
    files = tiny.write_jsonl(tmp_path / "rows.jsonl", rows), write_csv(tmp_path / "rows.csv", rows)
    fingerprints = set()
    for data in (rows, dataset, *files, tmp_path / "rows.parquet", tmp_path / "numpy.csv", files[0]):
        found, prepared = read(data)
        assert (found, values_of(prepared)) == (classes, values), data
        assert prepared.summary["dropped"] == ({"no label": 1} if None in labels else {})
        fingerprints.add(prepared.summary["fingerprint"])
    assert len(fingerprints) == 1
    assert read(with_labels(*reversed(labels)))[1].summary["fingerprint"] not in fingerprints


def test_numbers_in_evaluation_data_stand_only_for_classes_whose_order_was_given(read):
    rows, evaluated = with_labels("spam", "ham"), with_labels(0, 1)
    with pytest.raises(UsageError, match="the label '0' is none of the model's classes"):
        read(rows, eval_data=evaluated)
    assert values_of(read(rows, eval_data=evaluated, class_names="spam,ham")[2]) == [(0,), (1,)]


def test_spellings_of_one_label_are_one_class(read):
    assert read(with_labels(1, "1", " 1 ", 1.0, "1.00E+00", -2, "\N{MINUS SIGN}2"))[0].names == ("-2", "1")
    assert read(with_labels("caf\xe9", "cafe\u0301", "a\xa0b", "a b"))[0].names == ("a b", "caf\xe9")


def test_class_labels_of_datasets_keep_their_names_and_order(read, tmp_path):
    feature = datasets.ClassLabel(names=["yes", "maybe", "no"])
    single = datasets.Dataset.from_list(with_labels(2, -1, 0)).cast_column("label", feature)
    single.to_parquet(tmp_path / "rows.parquet")
    for data in (single, tmp_path / "rows.parquet"):
        classes, prepared = read(data)
        assert (classes, values_of(prepared)) == (Classes(("yes", "maybe", "no"), SINGLE), [(2,), (0,)])
        assert prepared.summary["dropped"] == {"no label": 1}
    multi = datasets.Dataset.from_list(with_labels([], [0, 2])).cast_column("label", datasets.List(feature))
    classes, prepared = read(multi)
    assert (classes, values_of(prepared)) == (Classes(("yes", "maybe", "no"), MULTI), [(), (0, 2)])


@pytest.mark.parametrize(
    ("columns", "flags"),
    [
        (("sentence1", "sentence2", "label"), None),
        (("Premise", "Hypothesis", "labels"), None),
        (("question", "sentence", "label"), None),
        (("a", "b", "gold"), "text=a,text_pair=b,label=gold"),
        (("sentence", "b", "labels"), "text_pair=b"),
    ],
)
def test_two_texts_are_tokenised_as_the_tokenizer_does(read, bert, tmp_path, columns, flags):
    cells = [("the red", "a [SEP] boat", "x"), ("dawn", "sails past", "y")]
    rows = [dict(zip(columns, each, strict=True)) | {"id": 1} for each in cells]
    _, prepared = read(write_csv(tmp_path / "rows.csv", rows), columns=flags or [])
    for example, (first, second, _) in zip(prepared.store, cells, strict=True):
        [sequence], expected = example.sequences, bert.tokenizer(first, second)
        assert (sequence.tokens.tolist(), sequence.types.tolist()) == (expected.input_ids, expected.token_type_ids)
    assert prepared.summary["ignored_columns"] == ["id"]


def test_a_long_chat_keeps_its_first_token_and_its_end(model_folder):
    rows = [{"messages": chat["messages"], "label": index % 2} for index, chat in enumerate(tiny.chats(4))]
    options = parse(ClassifyOptions, {"model": model_folder, "data": rows, "output_dir": "unused", "max_length": 9})
    data = LabelledData(options)
    sources = data.open()
    model = data.model_to_train(Pretrained.open(str(model_folder)))
    data.load(*sources, encoder_for(model, options), 0)
    whole = model.tokenizer.apply_chat_template(rows[1]["messages"])["input_ids"]
    assert data.prepared[0].store[1].sequences[0].tokens.tolist() == whole[:1] + whole[-8:]


def test_workers_keep_each_label_with_its_row(read, monkeypatch):
    monkeypatch.setattr(preparation, "TASK_ROWS", 300)
    labels = [None if index % 7 == 0 else index / 2 for index in range(1100)]
    _, prepared = read(iter(with_labels(*labels)), dataset_num_proc=2)
    assert values_of(prepared) == [(label,) for label in labels if label is not None]


@pytest.mark.parametrize(
    ("labels", "options", "classes", "values"),
    [
        ([1, 5], {"problem_type": REGRESSION}, Classes(("value",), REGRESSION), [(1,), (5,)]),
        (["1.1", "1.10"], {"problem_type": SINGLE}, Classes(("1.1", "1.10"), SINGLE), [(0,), (1,)]),
        (["a|b", "b"], {"problem_type": MULTI}, Classes(("a", "b"), MULTI), [(0, 1), (1,)]),
        ([[0.5, 2]], {"problem_type": REGRESSION}, Classes(("0", "1"), REGRESSION), [(0.5, 2)]),
        ([1, -1], {}, Classes(("-1", "1"), SINGLE), [(1,), (0,)]),
        ([1, -1, 0], {"class_names": "-1,0,1"}, Classes(("-1", "0", "1"), SINGLE), [(2,), (0,), (1,)]),
        (["a", "A"], {"class_names": "a,A"}, Classes(("a", "A"), SINGLE), [(0,), (1,)]),
        ([1, 0], {"class_names": "bad,good"}, Classes(("bad", "good"), SINGLE), [(1,), (0,)]),
        ([[0, 0, 1]], {"class_names": "x,y,z"}, Classes(("x", "y", "z"), MULTI), [(2,)]),
        (["a", "c"], {"stored": Classes(("c", "b", "a"), SINGLE)}, Classes(("c", "b", "a"), SINGLE), [(2,), (0,)]),
        (["a", "c"], {"stored": Classes(("x", "y"), SINGLE), "class_names": "a,c"}, Classes(("a", "c"), SINGLE), None),
    ],
)
def test_options_and_a_stored_classifier_decide_the_classes(read, labels, options, classes, values):
    found, prepared = read(with_labels(*labels), **options)
    assert found == classes
    assert values is None or values_of(prepared) == values


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        ([1, 2, 3, 4, 5], {}, "If these numbers are ratings on a scale, --problem-type regression"),
        ([0, 1], {"stored": Classes(("no", "yes"), SINGLE)}, "the numbers of these classes, from 0: no, yes"),
        (["a", "b", ""], {}, "rows dropped: no label (1)"),
        (["a", "b", {"a": 1}], {"skip_bad_rows": True}, "rows dropped: malformed (1)"),
        (["a", "b", "c"], {"class_names": "a,b", "skip_bad_rows": True}, "row 3: the label 'c' is none of"),
        (["a", "b"], {"max_length": 3}, "rows cut at 3 tokens (--max-length): 2"),
    ],
)
def test_what_was_chosen_or_left_out_is_said(read, caplog, labels, options, message):
    with caplog.at_level(logging.INFO, "packtrain"):
        read(with_labels(*labels), **options)
    assert message in caplog.text


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (with_labels("a", "a"), {}, "all rows are of the class 'a'"),
        (with_labels([], []), {}, "every row's list of labels is empty"),
        (with_labels(None, ""), {}, "no row has a text and a label"),
        ([{"text": "a boat", "stars": 1}], {}, "--columns text=text,label=stars"),
        ([{"review": "a boat", "label": 1}], {}, "no column is known as a text .* text=review,label=label"),
        ([{"text": "a", "premise": "a", "hypothesis": "a", "label": 1}], {}, "several columns could be the text"),
        ([{"text": "a", "label": 1, "labels": 2}], {}, "labels differs from label"),
        (with_labels("a", "b"), {"columns": "label=gold"}, "has no column 'gold'"),
        (with_labels(0.5, "NA"), {}, "row 2: the label 'NA' is no number, and other labels are fractions"),
        (with_labels("0,5", "1"), {}, "row 1: the label '0,5' may be one number"),
        (with_labels("a", "b", "a, b"), {}, "row 3: the label 'a, b' may be one class or a list"),
        (with_labels([0.5, 1]), {}, "lists fractions"),
        (with_labels(0, -1, 1), {}, "row 2: the label '-1' often marks a row with no label.* --class-names"),
        (with_labels(0, 1, "NaN"), {"problem_type": SINGLE}, "row 3: the label 'NaN' is no number"),
        (with_labels("Good", "bad", "good."), {}, "row 3: the label 'good.' looks like 'Good'"),
        (with_labels(["News"], ["news", "sport"]), {}, "row 2: the label 'news' looks like 'News'"),
        (with_labels(*[*range(0, 3000, 100)] * 3), {}, "one of 30 different ones in 90 rows"),
        (with_labels(1, "inf"), {"problem_type": REGRESSION}, "row 2: the label 'inf' must be a number"),
        (with_labels("a", ["a", "b"]), {"problem_type": SINGLE}, "row 2: .* is not one class"),
        (with_labels([0, 0, 1], [0, 1, 1], [1]), {}, "row 3: .* a 0 or 1 for each of 3 classes"),
        (with_labels("a", "b"), {"eval_data": with_labels("c")}, r"'c' is none of the model's classes \(a, b\)"),
        (with_labels("a", "c"), {"stored": Classes(("a", "b"), SINGLE)}, "row 2: the label 'c' .* --class-names"),
        (with_labels("a", "b"), {"max_length": 3, "long_chats": "drop"}, "longer than --max-length"),
        (with_labels("a", "b"), {"max_length": 2}, "has room only for special tokens"),
        (with_labels("a", "b"), {"class_names": "a,a"}, "each class once"),
    ],
)
def test_unclear_or_bad_labels_are_refused(read, rows, options, message):
    with pytest.raises(UsageError, match=message):
        read(rows, **options)


def test_a_resumed_run_keeps_its_classes(bert, tmp_path):
    settings = {"lr_scheduler_type": "constant", "resume": True, "accept_changed_data": True}
    packtrain.classify(bert.name, with_labels("a", "b"), tmp_path, max_steps=1, **settings)
    with pytest.raises(UsageError, match="'c' is none of the model's classes"):
        packtrain.classify(bert.name, with_labels("a", "c"), tmp_path, max_steps=2, **settings)
    with pytest.raises(UsageError, match=r"class.names"):
        packtrain.classify(bert.name, with_labels("a", "c"), tmp_path, max_steps=2, class_names="a,c", **settings)
