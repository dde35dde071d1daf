"""Input that is endless or far too large is refused before it fills the memory."""

import json
import os
import threading
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from packtrain import UsageError
from packtrain.config.commands import InspectOptions
from packtrain.config.env_file import load_env_file
from packtrain.config.parsing import read_config
from packtrain.data.readers import json_rows
from packtrain.data.readers.json_rows import Extent
from packtrain.data.rows import MOST_ROW_SIZE
from packtrain.models.hf.pretrained import Pretrained
from tests.support.data import rows_of

TRICKY = st.text('[]{}"\\é😀a', max_size=6)
VALUES = st.recursive(TRICKY, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TRICKY, inner, max_size=3))


def piped(path, content):
    os.mkfifo(path)
    threading.Thread(target=path.write_bytes, args=[content], daemon=True).start()
    return str(path)


@given(VALUES, st.integers(1, 9), st.booleans())
def test_a_values_end_is_found_in_the_block_that_holds_it(value, block, ascii_only):
    text = json.dumps([value], ensure_ascii=ascii_only)
    extent = Extent()
    ends = [extent.ends_in(text[start : start + block]) for start in range(0, len(text), block)]
    assert ends.index(True) == len(ends) - 1


def test_long_rows_are_read_whole(file, monkeypatch):
    monkeypatch.setattr(json_rows, "_BLOCK", 7)
    monkeypatch.setattr(json_rows, "_LONG_ROW", 10)
    rows = [{"text": 'a "}" \\' * count, "more": [[], {"b": "]"}]} for count in range(1, 9)]
    assert rows_of(file(json.dumps(rows), "a.json")) == rows
    with pytest.raises(UsageError, match="not valid JSON"):
        rows_of(file(json.dumps(rows)[:-9], "a.json"))


def test_a_huge_row_of_small_lists_is_refused_unparsed(file):
    path = file(b'{"text": "a", "more": [' + b"[]," * (MOST_ROW_SIZE // 4) + b"[]]}", "a.jsonl")
    tracemalloc.start()
    try:
        with pytest.raises(UsageError, match="line 1: the row is larger than the limit"):
            rows_of(path)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < MOST_ROW_SIZE  # the lists would take 15 times as much


def test_a_file_of_opening_brackets_is_refused_for_its_depth(file):
    with pytest.raises(UsageError, match="line 1: the row is nested deeper"):
        rows_of(file("[" * 5_000_000, "a.json"))


def test_endless_data_is_refused(tmp_path):
    for data in ("/dev/zero", "/dev/urandom", piped(tmp_path / "pipe", bytes(1000))):
        with pytest.raises(UsageError, match="is a device, or gives only NUL bytes"):
            rows_of(data)


def test_the_files_of_options_have_a_limit(model_folder, tmp_path, monkeypatch):
    with pytest.raises(UsageError, match="--config /dev/zero is larger than the limit of 1 MiB"):
        read_config("/dev/zero", InspectOptions)
    for option in ("chat_template", "add_tokens"):
        with pytest.raises(UsageError, match="/dev/zero is larger than the limit"):
            Pretrained.open(str(model_folder), **{option: "/dev/zero"})
    monkeypatch.chdir(tmp_path)
    Path(".env").write_bytes(bytes(2**20 + 1))
    with pytest.raises(UsageError, match=r"\.env is larger than the limit of 1 MiB"):
        load_env_file()


def test_the_files_of_options_may_be_pipes_with_a_byte_order_mark(model_folder, tmp_path):
    assert read_config(piped(tmp_path / "a", "seed = 3\r\n".encode("utf-16")), InspectOptions) == {"seed": 3}
    template = piped(tmp_path / "b", "{{ messages[0].content }}é".encode("utf-16"))
    tokens = piped(tmp_path / "c", "<buoy>\r\n".encode("utf-8-sig"))
    tokenizer = Pretrained.open(str(model_folder), chat_template=template, add_tokens=tokens).tokenizer
    assert tokenizer.chat_template == "{{ messages[0].content }}é"
    assert "<buoy>" in tokenizer.get_vocab()
