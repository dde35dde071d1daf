import base64
import struct

import pytest
import torch

from packtrain import UsageError
from tests.support.data import plain, prepare

IDS = [5, 6, 7, 8, 300]


def sequences(row, **options):
    return [sequence for example in prepare([row], **options).store for sequence in plain(example)]


def packed(kind):
    return base64.b64encode(struct.pack(f"<5{kind}", *IDS)).decode()


@pytest.mark.parametrize(
    "row",
    [
        {"input_ids": IDS, "seq_lengths": [2, 3]},
        {"Input_IDs": str(IDS), "document_lengths": "[2, 3]", "text": "unrelated"},
        {"input_ids": IDS, "attention_mask": [2, 3]},
        {"input_ids": IDS, "attention_mask": [2, 3, 0, 0, 0]},
        {"input_ids": IDS, "attention_mask": [1] * 5, "position_ids": [40, 41, 0, 1, 2]},
        {"input_ids": [*IDS, 0], "attention_mask": [1, 1, 2, 2, 2, 0]},
        {"input_ids": [0, *IDS], "attention_mask": [0, 1, 1, 1, 1, 1], "position_ids": [0, 0, 1, 0, 1, 2]},
        {"input_ids": torch.tensor([IDS]), "seq_lengths": [2, 3]},
        {"input_ids": packed("H"), "dtype": "uint16", "seq_lengths": [2, 3]},
        {"input_ids": {"base64": packed("q"), "dtype": "int64"}, "seq_lengths": [2, 3]},
    ],
)
def test_every_way_of_marking_documents(row):
    assert sequences(row) == [((5, 6), (0, 1)), ((7, 8, 300), (0, 1, 1))]


def test_a_mapping_can_state_the_type():
    assert sequences({"tokens": packed("I")}, columns="input_ids=tokens:uint32")[0][0] == tuple(IDS)


@pytest.mark.parametrize("mask", [{"labels": [5, -100, 7, -100, 300]}, {"completion_mask": [1, 0, 1, 0, 1]}])
def test_masks(mask):
    assert sequences({"input_ids": IDS} | mask) == [(tuple(IDS), (0, 0, 1, 0, 1))]
    assert sequences({"input_ids": IDS} | mask, train_on="all") == [(tuple(IDS), (0, 1, 1, 1, 1))]
    assert prepare([{"input_ids": IDS} | mask], max_length=4).summary["rows_cut"] == 1


def test_a_long_document_without_masks_is_split():
    assert sequences({"input_ids": IDS}, max_length=3) == [((5, 6, 7), (0, 1, 1)), ((7, 8, 300), (0, 1, 1))]
    assert prepare([{"input_ids": IDS, "seq_lengths": [1, 4]}], max_length=3).summary["rows_split"] == 1


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"labels": [*IDS[1:], -100]}, r"labels\[0\] is 6, and the token there is 5.*do not shift"),
        ({"labels": IDS[1:]}, "labels has 4 entries, and input_ids has 5"),
        ({"labels": [-100] * 5}, "nothing to score: no token to score"),
        ({"seq_lengths": [2, 2]}, "add up to 4, and the row has 5 tokens"),
        ({"loss_mask": [0, 0.5, 1, 1, 1]}, "loss_mask must be a list of whole numbers"),
        ({"tree_sizes": [2]}, "does not add up"),
        ({"input_ids": [5, 6] * 1025, "seq_lengths": [2] * 1025, "tree_sizes": [1025]}, "the limit is 1024"),
        ({"input_ids": [5, -100]}, "holds -100, which is no token"),
        ({"input_ids": [5, 2**40]}, "outside the model's vocabulary"),
        ({"input_ids": [5, 2**70]}, "must be a list of whole numbers"),
        ({"input_ids": packed("I")}, "its type is not stated"),
        ({"input_ids": packed("H"), "dtype": "uint32"}, "not a whole number of uint32 values"),
        ({"input_ids": packed("I"), "dtype": "object"}, "its type is 'object'"),
    ],
)
def test_bad_tokens_are_refused(row, message):
    with pytest.raises(UsageError, match=message):
        prepare([{"input_ids": IDS} | row])
