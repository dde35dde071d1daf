"""The cache of tokenised data, and the processes that fill it."""

import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from packtrain import UsageError
from packtrain.batch import Example
from packtrain.data import cache, preparation
from packtrain.data.workers import map_in_order
from packtrain.errors import TrainingError
from tests.support import tiny
from tests.support.data import plain, prepare, stored, trl_template


@pytest.fixture
def builds(monkeypatch, tmp_path):
    """A list that grows each time that data is tokenised."""
    monkeypatch.setenv("PACKTRAIN_CACHE", str(tmp_path / "cache"))
    started, writer = [], preparation.StoreWriter
    monkeypatch.setattr(preparation, "StoreWriter", lambda files: started.append(1) or writer(files))
    return started


def contents(prepared):
    return [plain(example) for example in prepared.store], prepared.summary


def test_a_second_start_tokenises_nothing(builds, chats_file):
    assert contents(prepare(chats_file)) == contents(prepare(chats_file, dataset_num_proc=1, seed=3))
    assert len(builds) == 1


@pytest.mark.parametrize("edited", ["data/store.py", "data/templates/profile.py", "batch.py"])
def test_a_change_to_the_code_that_makes_the_tables_starts_new_entries(tmp_path, monkeypatch, edited):
    package = shutil.copytree(Path(cache.__file__).parents[1], tmp_path / "packtrain")
    monkeypatch.setattr(cache, "__file__", str(package / "data" / "cache.py"))
    identity = cache.code_identity.__wrapped__
    assert identity() == cache.code_identity()
    with (package / edited).open("a") as file:
        file.write("# edited\n")
    assert identity() != cache.code_identity()


def with_added_token():
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["boat sails"])
    return tokenizer


@pytest.mark.parametrize(
    "change",
    [
        {"tokenizer": tiny.tokenizer("<s>" + tiny.CHATML)},
        {"tokenizer": with_added_token()},
        {"max_length": 30},
        {"train_on": "last"},
        {"columns": "text=messages[0].content"},
    ],
    ids=range(5),
)
def test_another_tokenizer_template_or_setting_has_its_own_entry(builds, chats_file, change):
    assert contents(prepare(chats_file)) != contents(prepare(chats_file, **change))


def test_an_edit_that_keeps_the_size_and_the_date_is_noticed(builds, chats_file):
    before, status = contents(prepare(chats_file)), chats_file.stat()
    chats_file.write_text(chats_file.read_text().replace("boat", "goat"))
    os.utime(chats_file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert contents(prepare(chats_file)) != before


def test_a_file_that_changes_while_it_is_read_is_refused(builds, chats_file, monkeypatch):
    chunk_of = preparation.chunk_of
    monkeypatch.setattr(preparation, "chunk_of", lambda rows: chats_file.write_text("[]") and chunk_of(rows))
    with pytest.raises(UsageError, match="changed while it was being read"):
        prepare(chats_file)


@pytest.mark.parametrize("name", ["tokens", "rows", "entry.json"])
def test_a_damaged_entry_is_built_again(builds, chats_file, tmp_path, name):
    expected = contents(prepare(chats_file))
    (file,) = tmp_path.glob(f"cache/tokens/*/{name}")
    os.truncate(file, 8)
    assert contents(prepare(chats_file)) == expected


def test_rows_from_python_leave_nothing_behind(builds, tmp_path):
    assert len(prepare(tiny.chats(3)).store) == 3
    assert not list(tmp_path.glob("cache/tokens/*"))


def test_two_jobs_at_once_build_it_once(builds, tmp_path):
    path = tiny.write_jsonl(tmp_path / "a.jsonl", tiny.chats(400))
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(lambda _: contents(prepare(path)), range(2))
    assert (first, len(builds)) == (second, 1)


def test_the_result_does_not_depend_on_processes_or_chunks(monkeypatch):
    rows = [row | {"label": index % 7 > 0} for index, row in enumerate(tiny.chats(60))]
    tokenizer = tiny.tokenizer(trl_template("qwen3").read_text())
    expected = contents(prepare(rows, tokenizer, 40))
    monkeypatch.setattr(preparation, "TASK_ROWS", 4)
    assert contents(prepare(rows, tokenizer, 40, dataset_num_proc=3)) == expected


def test_tasks_run_in_other_processes_and_are_not_read_far_ahead():
    tasks = iter(range(100))
    results = map_in_order(lambda task: (task, os.getpid()), tasks, 2)
    first = [next(results) for _ in range(10)]
    assert [task for task, _ in first] == list(range(10))
    assert os.getpid() not in {process for _, process in first[1:]}
    assert next(tasks) < 20
    results.close()


def test_a_killed_worker_is_an_error_and_not_a_hang():
    with pytest.raises(TrainingError, match="Lower --dataset-num-proc"):
        list(map_in_order(lambda task: task and os._exit(1), iter(range(9)), 2))


def test_a_killed_job_leaves_no_worker_no_lock_and_no_entry(builds, model_folder, tmp_path):
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [{"text": f"row {number}"} for number in range(30_000)])
    line = f"-m packtrain data --model {model_folder} --data {path} --dataset-num-proc 2"
    with subprocess.Popen([sys.executable, *line.split()], stdout=subprocess.PIPE) as process:
        while process.poll() is None and sum(f.stat().st_size for f in tmp_path.glob("cache/*/.*/.*/rows")) < 30_000:
            time.sleep(0.01)
        assert Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text()
        process.kill()
        assert process.stdout.read() == b""  # it ends only when the workers have, too
    assert not list(tmp_path.glob("cache/tokens/[!.]*/"))
    assert subprocess.run([sys.executable, *line.split()], capture_output=True, text=True).stdout.count("30,000 kept")
    assert not list(tmp_path.glob("cache/tokens/.*"))


def test_a_store_refuses_content_keys_since_it_would_drop_them():
    (sequence,) = Example.of(([1, 2, 3], [0, 1, 1])).sequences
    with pytest.raises(AssertionError, match="content keys"):
        stored([Example.of(sequence.with_content(slice(1, 2), 7))])
