"""Rows with images as people have them, and what a row cannot make packtrain do."""

import base64
import csv
import json
import os
import re
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from unicodedata import normalize

import datasets
import pandas as pd
import pytest
import torch

from packtrain.cli.main import main
from packtrain.config.data import EncodingOptions
from packtrain.data.corpus import prepare_all
from packtrain.data.images import loading, viewing
from packtrain.data.prompts import prompt_of, read_prompts
from packtrain.data.sources import LabelledSource, open_sources, read_document
from packtrain.data.tokenize.whole_texts import WholeTextEncoder
from packtrain.errors import UsageError
from packtrain.tools.serve.bodies import ChatBody
from tests.support.data import options_of
from tests.support.seeing import bytes_of, data_url, picture
from tests.support.templates import sequences_of

PICTURE, OTHER = picture(0), picture(1, (8, 24))
PNG = bytes_of(PICTURE)
BASE64 = base64.b64encode(PNG).decode()
TEXT = {"type": "text", "text": "What?"}
ANSWER = {"role": "assistant", "content": "Noise."}
QUESTION = {"question": "What?", "answer": "Noise."}


def asking(*parts, **columns):
    return {"messages": [{"role": "user", "content": list(parts)}, ANSWER], **columns}


def saying(words, **columns):
    return {"messages": [{"role": "user", "content": words}, ANSWER], **columns}


def written(folder, *rows):
    folder.mkdir(exist_ok=True)
    (folder / "a.png").write_bytes(PNG)
    (folder / "b.png").write_bytes(bytes_of(OTHER))
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "rows.jsonl"


def prepared(data, encoder, **options):
    settings = options_of(data, **options)
    (source,) = prepare_all(open_sources(settings)[0], encoder, settings)
    return source


def seen(sequence):
    """All that the model gets."""
    pixels = [image.inputs()["pixel_values"].numpy().tobytes() for image in sequence.images]
    return sequence.tokens.tolist(), sequence.weights.tolist(), [image.start for image in sequence.images], pixels


def seen_in(data, encoder, **options):
    return [seen(example.sequences[0]) for example in prepared(data, encoder, **options).store]


@pytest.fixture(scope="module")
def expected(encoder):
    return seen(sequences_of(encoder, asking({"type": "image", "image": PICTURE}, TEXT))[0])


SPELLINGS = {
    "a column": QUESTION | {"image": "a.png"},
    "a list": saying("What?", images=["./a.png"]),
    "both columns": QUESTION | {"image": "a.png", "images": ["a.png"]},
    "prompt and completion": {"prompt": "What?", "completion": "Noise.", "Image": " a.png "},
    "alpaca": {"instruction": "<image>What?", "input": "", "output": "Noise.", "images": '["a.png"]'},
    "llava": {"image": "a.png", "conversations": [{"from": "human", "value": "<image>What?"}, ANSWER]},
    "trl": asking({"type": "image", "text": None, "index": 0}, TEXT | {"index": None}, images=["a.png"]),
    "transformers": asking({"type": "image", "path": "a.png"}, TEXT),
    "repeated in the column": asking({"type": "image", "image": "a.png"}, TEXT, images=["a.png"]),
    "qwen": asking({"image": "a.png"}, {"text": "What?"}),
    "llama-factory": asking({"type": "image_url", "value": "a.png"}, {"type": "text", "value": "What?"}),
    "openai": asking({"type": "image_url", "image_url": {"url": data_url(PICTURE), "detail": "low"}}, TEXT),
    "responses": asking({"type": "input_image", "image_url": data_url(PICTURE), "detail": "auto"}, TEXT),
    "anthropic": asking(
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64}}, TEXT
    ),
    "bedrock": asking({"image": {"format": "png", "source": {"bytes": BASE64}}}, {"text": "What?"}),
    "gemini": {
        "contents": [
            {"role": "user", "parts": [{"inlineData": {"mimeType": "image/png", "data": BASE64}}, {"text": "What?"}]},
            {"role": "model", "parts": [{"text": "Noise."}]},
        ]
    },
    "ollama": {"messages": [{"role": "user", "content": "What?", "images": [BASE64]}, ANSWER]},
    "datasets": QUESTION | {"image": {"bytes": None, "path": "a.png"}},
    "windows": QUESTION | {"image": ".\\a.png"},
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_example_and_prompt(tmp_path, encoder, expected, spelling):
    data = written(tmp_path, SPELLINGS[spelling])
    assert seen_in(data, encoder) == [expected]
    options = options_of(data)
    (prompt,) = read_prompts(open_sources(options, prompts=True)[0][0], encoder, options)
    assert prompt.tokens.tolist() == expected[0][: expected[1].index(1)]
    assert prompt.images[0].inputs()["pixel_values"].numpy().tobytes() == expected[3][0]


def test_every_source_gives_the_same_example(tmp_path, encoder, expected):
    written(tmp_path)
    path = tmp_path / "a.png"
    table = datasets.Dataset.from_list([QUESTION | {"image": PICTURE}])
    table.to_parquet(tmp_path / "rows.parquet")
    with (tmp_path / "rows.csv").open("w") as file:
        csv.writer(file).writerows([[*QUESTION, "image"], [*QUESTION.values(), "a.png"]])
    values = PICTURE, PNG, path, str(path), path.as_uri(), {"bytes": PNG, "path": "gone.png"}
    frame = pd.DataFrame([QUESTION | {"images": [PICTURE]}])
    for data in (table, frame, tmp_path / "rows.parquet", tmp_path / "rows.csv"):
        assert seen_in(data, encoder) == [expected]
    assert seen_in([QUESTION | {"image": value} for value in values], encoder) == [expected] * len(values)
    assert seen_in([QUESTION | {"scan": "a.png"}], encoder, image_dir=tmp_path, columns="image=scan") == [expected]


@pytest.mark.parametrize(("on_disk", "in_row"), [("NFD", "NFC"), ("NFC", "NFD")])
def test_an_accent_in_a_path_may_be_composed_or_not(tmp_path, encoder, expected, on_disk, in_row):
    data = written(tmp_path, QUESTION | {"image": normalize(in_row, "mes été\\café 港.png")})
    path = tmp_path / normalize(on_disk, "mes été/café 港.png")
    path.parent.mkdir()
    path.write_bytes(PNG)
    assert seen_in(data, encoder) == [expected]
    (tmp_path / normalize(in_row, "mes été")).mkdir()
    (tmp_path / normalize(in_row, "mes été/café 港.png")).write_bytes(bytes_of(OTHER))
    assert seen_in(data, encoder, cache_dir=tmp_path / "cache") == seen_in([QUESTION | {"image": OTHER}], encoder)


def test_rows_may_have_none_one_or_several(tmp_path, encoder):
    indexed = [{"type": "image", "index": 1}, TEXT, {"type": "image", "index": 0}]
    rows = saying("Hi", images=[]), saying("<image>What?<image>", images=["b.png", "a.png"]), saying("Hi")
    data = written(tmp_path, *rows, asking(*indexed, images=["a.png", "b.png"]))
    (plain,) = sequences_of(encoder, saying("Hi"))
    (both,) = sequences_of(encoder, asking({"image": OTHER}, TEXT, {"image": PICTURE}))
    assert seen_in(data, encoder) == [seen(plain), seen(both), seen(plain), seen(both)]
    summary = prepared(data, encoder).summary
    assert (summary["images"], summary["image_tokens"], summary["largest_image"]) == (4, 2 * (15 + 12), 15)


def test_a_mark_is_text_in_data_without_images(encoder):
    (sequence,) = sequences_of(encoder, saying("What is <image> in SVG?", meta={"source": "web", "url": "svg.html"}))
    assert "What is <image> in SVG?" in encoder.spelling(sequence.tokens.tolist())


@pytest.mark.parametrize(
    ("row", "mapping"),
    [
        ({"image": "a.png", "text": "Noise."}, "answer=text"),
        ({"file_name": "a.png", "text": "Noise."}, "image=file_name,answer=text"),
        (QUESTION | {"path": "a.png"}, "image=path"),
        (QUESTION | {"file_name": "a.png"}, "image=file_name"),
        (QUESTION | {"question": "<image>What?", "scan": "a.png"}, "image=scan"),
        (QUESTION | {"photo": {"path": "a.png"}}, "image=photo"),
        (QUESTION | {"bild": "a.png"}, "image=bild"),
    ],
)
def test_an_image_that_would_be_left_out_is_refused_with_its_mapping(tmp_path, encoder, row, mapping):
    data = written(tmp_path, row)
    with pytest.raises(UsageError, match=f"line 1: .* would be left out. Add --columns {mapping} "):
        prepared(data, encoder)
    meant = asking({"image": PICTURE}, *([TEXT] if "question" in row else []))
    assert seen_in(data, encoder, columns=mapping) == [seen(sequences_of(encoder, meant)[0])]
    ignored = next(name for name, value in row.items() if "a.png" in str(value))
    assert not prepared(data, encoder, columns=f"{ignored}=").store.has_images


def test_a_question_or_an_answer_may_end_in_an_images_name(tmp_path, encoder):
    row = {"question": "Where is plot.png", "answer": "out/plot.png"}
    assert not prepared(written(tmp_path, row), encoder).store.has_images


@pytest.mark.parametrize("name", ["IMG_0001.HEIC", "download.jfif"])
def test_a_phones_or_a_browsers_image_is_not_left_out(tmp_path, encoder, name):
    with pytest.raises(UsageError, match="photo seems to hold an image"):
        prepared(written(tmp_path, QUESTION | {"photo": name}), encoder)


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"image": "a.png", "caption": "Noise."}, []),
        ({"Bild": "a.png", "Beschreibung": "Noise."}, []),
        ({"image": "./././././a.png", "ask": "What?", "said": "Noise."}, [TEXT]),
    ],
)
def test_the_advice_for_unknown_columns_shows_the_image_and_not_its_name(tmp_path, encoder, row, words):
    data = written(tmp_path, row)
    with pytest.raises(UsageError, match="its format is unknown") as refusal:
        prepared(data, encoder)
    first, *others = re.findall(r"--columns (\S+) for", str(refusal.value))
    assert seen_in(data, encoder, columns=first) == [seen(sequences_of(encoder, asking({"image": PICTURE}, *words))[0])]
    assert f"text={next(iter(row))}" not in others


FAULTS = [
    (QUESTION | {"image": "gone.png"}, "image 'gone.png' is missing"),
    (QUESTION | {"image": "C:\\Users\\Ann\\a.png"}, "is on a Windows drive"),
    (QUESTION | {"images": ["a.png", "cut.jpg"]}, r"images\[1\] 'cut.jpg' is damaged"),
    (QUESTION | {"image": "cut.png"}, "is damaged"),
    (QUESTION | {"image": "secret.txt"}, "is not an image"),
    (QUESTION | {"image": "program.eps"}, "is not an image"),
    (QUESTION | {"image": "pipe.png"}, "is not a regular file"),
    (QUESTION | {"image": "."}, "is not a regular file"),
    (QUESTION | {"image": "a\0.png"}, "cannot be read"),
    (QUESTION | {"image": "huge.png"}, "larger than the limit of 64 MiB"),
    (QUESTION | {"image": "wide.ppm"}, "more than the limit of 80 million pixels"),
    (QUESTION | {"image": "thin.png"}, "has 300 x 1 pixels, which the model's processor refuses"),
    (QUESTION | {"image": "data:image/png;base64,?!"}, "not valid base64"),
    (QUESTION | {"image": 7}, "image must be an image's path"),
    (saying("<image><image>", image="a.png"), "has 1 image in its column, and its turns have 2 places"),
    (saying("<image>", images=["a.png", "b.png"]), "has 2 images in its column, and its turns have 1 place "),
    (saying("<image>"), "has 0 images in its column"),
    (saying("<image>\udfff", image="a.png"), "surrogate"),
    ({"messages": [ANSWER | {"role": "user"}, ANSWER | {"content": [{"image": "a.png"}]}]}, "only a user's turn"),
]


@pytest.mark.parametrize(("row", "message"), FAULTS)
def test_a_bad_image_is_named_with_its_row_or_skipped(tmp_path, encoder, row, message):
    good = (saying("What?") if "messages" in row else QUESTION) | {"image": "a.png"}
    data = written(tmp_path, good, row)
    (tmp_path / "cut.jpg").write_bytes(bytes_of(picture(size=(64, 64)), "JPEG")[:-200])
    (tmp_path / "cut.png").write_bytes(PNG[:-200])
    (tmp_path / "secret.txt").write_text("hunter2")
    (tmp_path / "program.eps").write_text("%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n")
    (tmp_path / "wide.ppm").write_bytes(b"P5 9000 9000 255 ")
    (tmp_path / "thin.png").write_bytes(bytes_of(picture(size=(300, 1))))
    os.mkfifo(tmp_path / "pipe.png")
    with (tmp_path / "huge.png").open("wb") as file:
        file.truncate(loading.MOST_IMAGE_BYTES + 1)
    with pytest.raises(UsageError, match=f"rows.jsonl, line 2: .*{message}") as refusal:
        prepared(data, encoder)
    assert "hunter2" not in str(refusal.value)
    cache = tmp_path / "cache"
    assert prepared(data, encoder, skip_bad_rows=True, cache_dir=cache).summary["dropped"] == {"malformed": 1}
    assert not any(b"hunter2" in path.read_bytes() for path in cache.rglob("*") if path.is_file())


@pytest.fixture
def served(tmp_path):
    """The URL of a folder, and the paths that were asked for."""
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield f"http://127.0.0.1:{server.server_port}", asked
    server.shutdown()
    server.server_close()


def test_a_url_is_fetched_only_on_request_and_once(tmp_path, encoder, expected, served):
    url, asked = served
    data = written(tmp_path, QUESTION | {"image": f"{url}/a.png?token=hunter2"})
    with pytest.raises(UsageError, match=r"line 1: image .* is remote.*--fetch-images") as refusal:
        prepared(data, encoder)
    assert "hunter2" not in str(refusal.value)
    assert not asked
    assert seen_in(data, encoder, fetch_images=True) == seen_in(data, encoder, fetch_images=True) == [expected]
    assert len(asked) == 1
    with pytest.raises(UsageError, match=r"cannot be fetched: .*404") as refusal:
        prepared([QUESTION | {"image": f"{url}/gone.png?token=hunter2"}], encoder, fetch_images=True)
    assert "hunter2" not in str(refusal.value)
    with pytest.raises(UsageError, match="a URL of another kind"):
        prepared([QUESTION | {"image": f"simplecache::file://{tmp_path}/a.png"}], encoder, fetch_images=True)


def test_a_remote_files_images_lie_beside_it(tmp_path, encoder, expected, served):
    url, _ = served
    (written(tmp_path, QUESTION | {"image": "my a.png"}).parent / "a.png").rename(tmp_path / "my a.png")
    assert seen_in(f"{url}/rows.jsonl", encoder, fetch_images=True) == [expected]


def test_a_remote_file_names_no_local_image_unless_it_is_trusted(tmp_path, encoder, expected, served):
    data = f"{served[0]}/rows.jsonl"
    for where in (str(tmp_path / "gone.png"), (tmp_path / "a.png").as_uri(), str(tmp_path / "a.png")):
        written(tmp_path, QUESTION | {"image": where})
        with pytest.raises(UsageError, match="is on this machine, and a remote file names it"):
            prepared(data, encoder, fetch_images=True)
    assert seen_in(data, encoder, image_dir=str(tmp_path)) == [expected]


def test_a_hub_dataset_names_only_its_own_images_unless_it_is_trusted(tmp_path, monkeypatch, encoder, expected):
    downloads, load = tmp_path / "downloads", datasets.load_dataset
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(downloads))
    written(tmp_path / "private")

    def publish(image):
        rows = str(written(downloads, QUESTION | {"image": str(image)}))
        dataset = load("json", data_files=rows, cache_dir=tmp_path / f"cache{len(str(image))}")
        monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: dataset)

    publish(downloads / "a.png")
    assert seen_in("owner/set", encoder) == [expected]
    for outside in (tmp_path / "private/a.png", downloads / "../private/a.png"):
        publish(outside)
        with pytest.raises(UsageError, match="is not part of the Hub dataset that names it"):
            prepared("owner/set", encoder)
    assert seen_in("owner/set", encoder, image_dir=str(tmp_path)) == [expected]


def test_a_request_reads_no_file_and_fetches_no_url(tmp_path, encoder, expected, served):
    url, asked = served
    path = written(tmp_path).parent / "a.png"
    messages = set()
    for where in (str(path), path.as_uri(), str(tmp_path / "gone.png"), f"{url}/a.png"):
        turns = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": where}}]}]
        for request in (turns, {"messages": turns}, {"question": "What?", "image": where}):
            with pytest.raises(UsageError, match="which a request may not name") as refusal:
                prompt_of(request, "The request", encoder)
            messages.add(str(refusal.value).rpartition(" is a ")[2])
        with pytest.raises(UsageError, match="which a request may not name"):
            ChatBody.model_validate({"model": "any", "messages": turns}).encoded(encoder)
    assert len(messages) == 1  # so it does not tell which files exist
    assert not asked
    prompt = prompt_of({"question": "What?", "image": data_url(PICTURE)}, "The request", encoder)
    assert prompt.images[0].inputs()["pixel_values"].numpy().tobytes() == expected[3][0]


def test_the_cache_holds_no_pixels_and_other_bytes_once(tmp_path, encoder):
    large = bytes_of(picture(size=(64, 64)))
    data = written(tmp_path, *[QUESTION | {"image": each} for each in ("large.png", data_url(OTHER))] * 40)
    (tmp_path / "large.png").write_bytes(large)
    store = prepared(data, encoder, cache_dir=tmp_path / "cache", dataset_num_proc=2).store
    assert seen(store[78].sequences[0]) == seen(store[0].sequences[0]) != seen(store[79].sequences[0])
    stored = b"".join(path.read_bytes() for path in (tmp_path / "cache").rglob("*") if path.is_file())
    assert stored.count(bytes_of(OTHER)) == 1
    assert large[100:200] not in stored


def test_the_fingerprint_follows_the_images_and_not_their_folder(tmp_path, encoder, monkeypatch):
    data = written(tmp_path / "one", QUESTION | {"image": "a.png"})
    first = prepared(data, encoder)
    with monkeypatch.context() as patch:  # an unchanged corpus is not read again
        patch.delattr(viewing, "checked_size")
        assert prepared(data, encoder).summary == first.summary
    assert prepared(written(tmp_path / "two", QUESTION | {"image": "a.png"}), encoder).summary == first.summary

    path = data.parent / "a.png"
    before = path.stat()
    path.write_bytes(bytes_of(picture(2)))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    changed = prepared(data, encoder)
    assert changed.summary["fingerprint"] != first.summary["fingerprint"]
    assert torch.is_tensor(changed.store[0].sequences[0].images[0].inputs()["pixel_values"])
    with pytest.raises(UsageError, match=f"{re.escape(str(path))}' has changed since the data was prepared"):
        first.store[0].sequences[0].images[0].inputs()


def test_a_skipped_row_returns_with_its_image(tmp_path, encoder):
    data = written(tmp_path, QUESTION | {"image": "a.png"}, QUESTION | {"image": "late.png"})
    assert len(prepared(data, encoder, skip_bad_rows=True).store) == 1
    (tmp_path / "late.png").write_bytes(PNG)
    assert len(prepared(data, encoder, skip_bad_rows=True).store) == 2


def test_the_data_command_shows_each_image_and_exports_none(tmp_path, folder_of, capsys):
    command = ["data", "--model", str(folder_of("qwen3_vl")), "--data", str(tmp_path / "rows.jsonl")]
    written(tmp_path, saying("Is <image> in <image>?", images=["a.png", data_url(OTHER)]))
    assert not main(command)
    shown = capsys.readouterr().out
    assert "Is <|vision_start|>[image a.png, 20 x 12: 15 tokens]<|vision_end|> in " in shown
    assert "[image, 8 x 24: 12 tokens]" in shown
    assert re.search(r"images +2 with 27 tokens \(\d+%\), the largest 15", shown)
    assert main([*command, "--export", str(tmp_path / "shards")]) == 2
    assert "has images, and MDS shards hold only tokens" in capsys.readouterr().err
    assert not (tmp_path / "shards").exists()


def test_classifiers_and_reward_models_refuse_images(encoder):
    whole = WholeTextEncoder(encoder.tokenizer, EncodingOptions(), 512, encoder.vocabulary, 0)
    pair = {"prompt": "Which?", "chosen": "This.", "rejected": "That.", "images": [PICTURE]}
    with pytest.raises(UsageError, match=r"row 1 has an image, and a classifier or a reward .* --columns images= "):
        whole.encode_document(read_document(pair, "row 1"))
    with pytest.raises(UsageError, match=r"image is set.*A classifier takes only text"):
        read_document({"text": "A cat", "label": 1, "image": "a.png"}, "row 1", kind=LabelledSource)


@pytest.mark.slow
def test_text_loads_no_processor(tmp_path, folder_of):
    data = written(tmp_path, QUESTION)
    program = (
        "import sys; from packtrain.cli.main import main; assert not main(sys.argv[1:]);"
        "assert not [name for name in sys.modules if 'images.viewing' in name or 'processing_qwen' in name]"
    )
    command = [sys.executable, "-c", program, "data", "--model", folder_of("qwen3_vl"), "--data", data]
    subprocess.run(command, check=True, capture_output=True)
