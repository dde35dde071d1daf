import base64

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from packtrain.data.arrays import FLOAT_TYPES, INTEGER_TYPES, packed, unpacked
from tests.support import tiny
from tests.support.data import plain, prepare


@given(st.sampled_from(INTEGER_TYPES + FLOAT_TYPES), st.data())
def test_a_batch_equals_the_standard_library_on_each_array(dtype, data):
    batch = data.draw(st.lists(arrays.arrays(dtype, st.integers(0, 9)), max_size=6))
    contents = [array.astype(array.dtype.newbyteorder("<")).tobytes() for array in batch]
    found = packed(batch, dtype)
    assert found == [{"dtype": dtype, "base64": base64.b64encode(each).decode()} for each in contents]
    assert [unpacked(each["base64"], dtype).tobytes() for each in found] == contents


def test_values_are_converted_and_never_wrapped():
    assert packed([np.array([1, 258], ">i8")], "uint16")[0]["base64"] == base64.b64encode(b"\1\0\2\1").decode()
    with pytest.raises(ValueError, match="65536 does not fit in uint16"):
        packed([np.array([1, 65536])], "uint16")


def generated():
    arrays = {
        "token_ids": ([7, 300], "uint32"),
        "logprobs": ([-0.5, -2.25], "float32"),
        "input_ids": ([5, 6, 7, 300], "uint32"),
        "completion_mask": ([0, 0, 1, 1], "uint8"),
    }
    line = {name: packed([np.array(values)], dtype)[0] for name, (values, dtype) in arrays.items()}
    return [{"row": 1, "dropped": "the prompt is empty"}, {"row": 2, "text": "a", "finish_reason": "stop"} | line]


def test_generated_lines_are_tokenised_data_and_dropped_ones_are_counted(tmp_path):
    prepared = prepare(tiny.write_jsonl(tmp_path / "out.jsonl", generated()))
    assert list(map(plain, prepared.store)) == [(((5, 6, 7, 300), (0, 0, 1, 1)),)]
    assert (prepared.summary["shape"], prepared.store.row(0).dropped) == ("tokenised", "marked as dropped")
