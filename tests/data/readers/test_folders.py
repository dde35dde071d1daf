"""Folders, globs, splits and Hub names."""

import gzip
from pathlib import Path

import datasets
import httpx
import huggingface_hub
import pytest
from huggingface_hub.errors import GatedRepoError

from packtrain import UsageError
from packtrain.data.sources import open_sources
from tests.support import tiny
from tests.support.data import options_of, prepare, rows_of


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(*names):
    """Each file's one row is its own name."""
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        tiny.write_jsonl(Path(name), [{"text": name}])


def texts(data):
    return [row["text"] for row in rows_of(data)]


def test_a_folder_gives_its_data_files_in_order_and_names_the_rest(caplog):
    write("d/b.jsonl", "d/a/z.json", "d/.hidden.json", "d/_SUCCESS", "d/README.md", "d/run.py", "other/e.jsonl")
    Path("d/c.csv.gz").write_bytes(gzip.compress(b"Text\nc\n"))
    Path("d/linked").symlink_to("../other")
    Path("d/loop").symlink_to(".")
    assert [next(iter(row.values())) for row in rows_of("d")] == ["d/a/z.json", "d/b.jsonl", "c", "other/e.jsonl"]
    assert "not in their folder's index: d/run.py\n" in caplog.text


def test_a_folders_images_are_not_said_to_be_left_out(caplog):
    write("d/metadata.jsonl", "d/a.JPG", "d/run.py")
    assert texts("d") == ["d/metadata.jsonl"]
    assert "used only where a row names them: d/a.JPG\n" in caplog.text
    assert "index: d/run.py\n" in caplog.text


def test_captions_beside_their_images_are_not_taken_for_plain_text():
    for name in ("a.txt", "a.png", "b.txt", "b.JPG"):
        Path("d").mkdir(exist_ok=True)
        Path("d", name).write_text(name)
    with pytest.raises(UsageError, match=r"d/a\.txt seems to be the caption of an image"):
        texts("d")
    assert texts("d/**/*.txt") == ["a.txt", "b.txt"]
    Path("d/b.JPG").unlink()  # now a corpus that happens to have an illustration
    assert texts("d") == ["a.txt", "b.txt"]


def test_a_glob_takes_what_it_matches_and_a_name_that_exists_is_no_glob():
    write("train.jsonl", "test.jsonl", "d/deep/a.jsonl", "[old]:1.jsonl")
    assert texts("t*.jsonl") == ["test.jsonl", "train.jsonl"]
    assert texts("d/**/*.jsonl") == ["d/deep/a.jsonl"]
    assert texts("[old]:1.jsonl") == ["[old]:1.jsonl"]


@pytest.mark.parametrize("pattern", ["d/*", "d/**", "d/**/*", "d/**/*.jsonl"])
def test_a_glob_reads_each_file_once_and_no_hidden_one(pattern):
    wanted = ["d/_a.jsonl", "d/sub/b.jsonl", "d/sub/deep/c.jsonl"]
    write(*wanted, "d/README.md", "d/._a.jsonl", "d/.ipynb_checkpoints/a.jsonl")
    assert sorted(texts(pattern)) == wanted


def test_copies_in_other_formats_are_read_only_through_a_glob():
    write("d/train.json", "d/train.jsonl", "languages/a.en.jsonl", "languages/a.fr.jsonl")
    with pytest.raises(UsageError, match=r"d/train.json, d/train.jsonl, which may be copies.*'d/\*\*' for all"):
        texts("d")
    assert len(texts("d/**")) == len(texts("languages")) == 2


@pytest.mark.parametrize("data", ["d", "d/*", "d/**"])
def test_files_with_unlucky_names_are_read(data):
    names = ["LICENSE.json", "_metadata.jsonl", "_success.jsonl", "billing.jsonl", "dataset_info.jsonl"]
    names += ["dev_tools.jsonl", "license.jsonl", "readme.ndjson", "readme_qa.jsonl", "unit_testing.jsonl"]
    write(*(f"d/{name}" for name in names))
    Path("d/index.json").write_text('[{"text": "shards"}]')
    assert sorted(texts(data)) == [*(f"d/{name}" for name in names), "shards"]


@pytest.mark.parametrize("data", ["d", "d/*", "d/**"])
def test_what_is_passed_over_is_named_if_it_could_be_data(data, caplog):
    caplog.set_level("INFO", "packtrain")
    write("d/a.jsonl", "d/.b.jsonl", "d/.old/c.jsonl", "d/license.txt", "d/_SUCCESS")
    assert texts(data) == ["d/a.jsonl"]
    assert "a README or a licence: .b.jsonl, .old, license.txt\n" in caplog.text


def test_a_glob_that_spells_out_a_hidden_name_or_a_readme_reads_it():
    write("d/.b.jsonl", "d/one/README.md", "d/two/README.md")
    assert texts("d/.*.jsonl") == ["d/.b.jsonl"]
    assert texts("d/*/README.md") == ["d/one/README.md", "d/two/README.md"]


@pytest.mark.parametrize("data", ["d", "d/**", "d/**/*", "d/**/*.jsonl"])
def test_linked_folders_are_followed_and_each_file_is_read_once(data):
    write("d/a.jsonl", "far/deep/b.jsonl", "outside.jsonl")
    for link, target in {"linked": "../far", "twice": "../far", "loop": ".", "up": "..", "z.jsonl": "a.jsonl"}.items():
        Path("d", link).symlink_to(target)
    Path("far/back").symlink_to("../d")
    Path("d/y.jsonl").hardlink_to("d/a.jsonl")
    assert texts(data) == ["d/a.jsonl", "far/deep/b.jsonl"]
    assert texts("d/lin*/deep/*.jsonl") == ["far/deep/b.jsonl"]


@pytest.mark.parametrize("names", ["qa qa_dev", "qa dev", "qa train dev_matched", "qa eval_questions", "qa a/test/b"])
def test_a_likely_test_set_beside_files_of_no_split_is_refused(names):
    write(*(f"d/{name}.jsonl" for name in names.split()))
    with pytest.raises(UsageError, match=f"{names.split()[-1]}.jsonl looks like a"):
        texts("d")


def test_the_names_of_documents_are_no_splits():
    write("d/intro.md", "d/testing.md", "d/training.md")
    assert len(texts("d")) == 3
    write("d/wiki.train.txt", "d/wiki.test.txt")
    with pytest.raises(UsageError, match=r"wiki\.test\.txt looks like a test set"):
        texts("d")


def test_files_may_differ_in_format_but_not_in_kind():
    write("d/a.jsonl")
    tiny.write_jsonl(Path("d/b.jsonl"), tiny.chats(1))
    assert prepare("d").summary["shape"] == "messages + text"
    tiny.write_jsonl(Path("d/c.jsonl"), [{"prompt": "a"}])
    with pytest.raises(UsageError, match=r"c\.jsonl, line 1: this file holds prompts"):
        prepare("d")


def test_a_folder_with_splits_never_trains_on_its_test_set():
    write("d/data/train-00000.jsonl", "d/data/train-00001.jsonl", "d/data/test-00000.jsonl", "d/dev/no_train.jsonl")
    assert texts("d") == texts("d:train") == ["d/data/train-00000.jsonl", "d/data/train-00001.jsonl"]
    assert texts("d:test") == ["d/data/test-00000.jsonl"]
    _, (evaluated,) = open_sources(options_of("d"), eval_data="d")
    assert evaluated.sample[0].fields == {"text": "d/dev/no_train.jsonl"}


def test_a_clone_of_a_hub_dataset_keeps_its_splits_apart():
    files = [f"d/data/{split}-00000-of-00001-a3ec.jsonl" for split in ("train_sft", "train_gen", "test_sft")]
    write(*files)
    assert texts("d:train_sft") == files[:1]
    with pytest.raises(UsageError, match="has the splits test_sft, train_gen, train_sft"):
        texts("d")


def test_folders_saved_by_datasets():
    splits = {name: datasets.Dataset.from_dict({"text": [f"{name} 1", f"{name} 2"]}) for name in ("train", "extra")}
    datasets.DatasetDict(splits).save_to_disk("saved", num_shards={"train": 2, "extra": 1})
    datasets.load_from_disk("saved/train").map(lambda _: {"text": "mapped"})  # leaves a cache file beside the data
    assert texts("saved") == texts("saved/train") == ["train 1", "train 2"]
    assert texts("saved:extra") == ["extra 1", "extra 2"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("missing.jsonl", "missing.jsonl: No such file or folder"),
        ("d/*.csv", "No such file"),
        ("d/missing", "No such file"),
        ("d", "has the splits test, validation. Choose one, as in d:test"),
        ("d:other", "has the splits test, validation"),
        ("d/test.jsonl:train", "is a file, and has no splits"),
        ("", "location is empty"),
        ("mixed", r"test.jsonl looks like a test set.*'mixed/\*\*' for all"),
        ("code", "holds no data files"),
        ("nonsense://a/b.jsonl", "Protocol not known"),
    ],
)
def test_a_location_that_gives_nothing_is_refused(data, message):
    write("d/test.jsonl", "d/val.jsonl", "code/a.py", "mixed/data.jsonl", "mixed/test.jsonl")
    with pytest.raises(UsageError, match=message):
        rows_of(data)


@pytest.fixture
def card(tmp_path, monkeypatch):
    """The card of owner/set. `datasets` itself reads the repository, from a folder that stands in for the Hub."""
    write("hub/owner/set/a/train.jsonl", "hub/owner/set/a/test.jsonl", "hub/owner/set/b/train.jsonl")
    subsets = "- {config_name: a, data_dir: a, default: true}\n- {config_name: b, data_dir: b}"
    (path := Path("hub/owner/set/README.md")).write_text(f"---\nconfigs:\n{subsets}\n---\n")
    load = datasets.load_dataset
    monkeypatch.setattr(
        datasets,
        "load_dataset",
        lambda name, *a, **k: load(f"{tmp_path}/hub/{name}", *a, **k, cache_dir=tmp_path / "c"),
    )
    return path


def test_a_hub_name_with_a_subset_and_a_split(card):
    for name, file in {"": "a/train", ":test": "a/test", "/b": "b/train", "/a:test[:1]": "a/test"}.items():
        assert texts(f"owner/set{name}") == [f"hub/owner/set/{file}.jsonl"]
    assert prepare("owner/set").summary["fingerprint"] != prepare("owner/set:test").summary["fingerprint"]
    with pytest.raises(UsageError, match=r"loading it from Hugging Face failed.*owner/dataset\[/subset\]\[:split\]"):
        rows_of("owner/set:nothing")


def test_hub_splits_that_share_rows_are_refused(card):
    tiny.write_jsonl(Path("hub/owner/set/a/train.jsonl"), [{"text": letter} for letter in "abcd"])
    for data, held in [("", "/a:train"), ("", ":train[:1]"), (":train[:3]", ":train[50%:]"), (":all", ":test")]:
        with pytest.raises(UsageError, match="share rows"):
            open_sources(options_of(f"owner/set{data}"), f"owner/set{held}")
    for data, held in [("", ""), (":train[:75%]", ":train[75%:]"), ("", "/b:train")]:
        assert all(open_sources(options_of(f"owner/set{data}"), f"owner/set{held}"))


def test_the_subsets_are_listed_if_one_must_be_chosen_and_may_have_any_name(card):
    card.write_text(card.read_text().replace(", default: true", "").replace("name: b", "name: c++"))
    with pytest.raises(UsageError, match=r"\['a', 'c\+\+'\]\. Check the name"):
        rows_of("owner/set")
    assert texts("owner/set/c++:train") == ["hub/owner/set/b/train.jsonl"]


def test_a_gated_dataset_asks_for_a_token(monkeypatch):
    def refuse(*_, **__):
        raise GatedRepoError("gated", response=httpx.Response(401, request=httpx.Request("HEAD", "http://127.0.0.1")))

    monkeypatch.setattr(datasets.load, "_raise_if_offline_mode_is_enabled", lambda: None)
    monkeypatch.setattr(datasets.load.HfApi, "hf_hub_download", refuse)
    with pytest.raises(UsageError, match=r"is a gated dataset.*set HF_TOKEN"):
        rows_of("owner/set")


def test_offline_the_name_is_not_blamed(monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UsageError, match=r"OfflineModeIsEnabled\)\. Check the path, or the connection"):
        rows_of("owner/set")
