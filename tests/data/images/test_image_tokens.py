"""An image's tokens and pixels are those of transformers' own processor."""

import json
import shutil

import numpy as np
import pytest
import torch

from packtrain.config.engine import EngineOptions
from packtrain.data.formats.documents import LOCAL_FILES
from packtrain.data.prompts import begun_prompt_of, prompt_of
from packtrain.data.sources import read_document
from packtrain.engine.model_choice import open_model
from packtrain.errors import UsageError
from tests.support import seeing, tiny
from tests.support.data import stretches
from tests.support.seeing import FAMILIES, picture
from tests.support.templates import encoder_of as text_encoder_of
from tests.support.templates import sequences_of

IMAGE = {"type": "image"}


def text(words):
    return {"type": "text", "text": words}


def user(*parts):
    return {"role": "user", "content": list(parts)}


def answer(words):
    return {"role": "assistant", "content": [text(words)]}


def by_transformers(processor, messages, images, **options):
    rendered = processor.apply_chat_template(messages, tokenize=False, **options)
    return processor(text=[rendered], images=[images], add_special_tokens=False, return_tensors="pt")


def check_against(processor, encoder, sizes):
    images = [picture(seed, size) for seed, size in enumerate(sizes)]
    asked = [user(IMAGE, text("Compare\n"), IMAGE, IMAGE), answer("Alike."), user(text("And"), IMAGE, text("\nthis?"))]
    expected = by_transformers(processor, asked, images, add_generation_prompt=True)
    prompt = prompt_of({"messages": asked, "images": images}, "row 1", encoder)
    assert prompt.tokens.tolist() == expected["input_ids"][0].tolist()

    *_, sequence = sequences_of(encoder, {"messages": [*asked, answer("Unlike.")], "images": images})
    whole = by_transformers(processor, [*asked, answer("Unlike.")], images)["input_ids"][0].tolist()
    if whole[: len(prompt.tokens)] == prompt.tokens.tolist():  # Gemma 4 prompts with more than it writes
        assert sequence.tokens.tolist() == whole[: len(sequence.tokens)]
    scored = "".join(words for is_scored, words in stretches(sequence, encoder.tokenizer) if is_scored)
    assert "Unlike." in scored
    assert not any(each in scored for each in (*encoder.images.markers, "Compare", "this?"))

    covered = np.zeros(len(sequence.tokens), bool)
    for span, image in zip(sequence.images, images, strict=True):
        alone = processor(text=[processor.image_token], images=[[image]], return_tensors="pt")
        inputs = span.inputs()
        assert "pixel_values" in inputs
        assert all(torch.equal(value, alone[name]) for name, value in inputs.items())
        assert list(span.grid) == (alone["image_grid_thw"][0].tolist() if "image_grid_thw" in alone else [])
        is_placeholder = sequence.tokens[span.start : span.stop] == encoder.images.placeholder
        assert is_placeholder[[0, -1]].all()
        assert is_placeholder.sum() == (alone["input_ids"] == encoder.images.placeholder).sum()
        covered[span.start : span.stop] = True
    assert covered[sequence.tokens == encoder.images.placeholder].all()


@pytest.mark.parametrize("family", FAMILIES)
def test_tokens_and_pixels_are_the_processors(folder_of, family):
    folder = folder_of(family)
    check_against(seeing.processor_of(folder), seeing.encoder_of(folder), [(20, 12), (3, 3), (9, 70), (1, 1)])


@pytest.mark.slow
def test_real_smolvlm_gets_its_processors_tokens():
    import transformers

    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    processor = transformers.AutoProcessor.from_pretrained(name, backend="pil")
    check_against(processor, seeing.encoder_of(name), [(640, 100), (100, 640), (640, 100), (640, 100)])


@pytest.mark.parametrize("family", FAMILIES)
def test_text_that_spells_an_image_token_stays_text(folder_of, family):
    encoder = seeing.encoder_of(folder_of(family))
    spelled = " ".join(sorted(encoder.images.markers))
    ids = encoder.tokenizer.convert_tokens_to_ids(sorted(encoder.images.markers))

    def marker_count(words, *parts):
        row = {"messages": [user(text(words), *parts, text(words)), answer(words)]}
        (sequence,) = sequences_of(encoder, row)
        assert encoder.spelling(sequence.tokens.tolist()).count(words) == 3
        return np.isin(sequence.tokens, ids).sum()

    image = {"type": "image", "image": picture()}
    assert marker_count(spelled) == 0
    assert marker_count(spelled, image) == marker_count("Plain words", image) > 0


def test_a_long_chat_keeps_each_image_in_its_place(folder_of, encoder):
    images = [picture(seed, (4 + 4 * seed, 4)) for seed in range(20)]
    messages = [turn for at in range(20) for turn in (user(IMAGE, text(f"Q{at}")), answer(f"A{at}"))]
    (sequence,) = sequences_of(encoder, {"messages": messages, "images": images})
    expected = by_transformers(seeing.processor_of(folder_of("qwen3_vl")), messages, images)
    assert sequence.tokens.tolist() == expected["input_ids"][0, :-1].tolist()  # less the newline after the stop
    assert [list(span.grid) for span in sequence.images] == expected["image_grid_thw"].tolist()
    scored = [words for is_scored, words in stretches(sequence, encoder.tokenizer) if is_scored]
    assert scored == [f"A{at}<|im_end|>" for at in range(20)]


@pytest.mark.parametrize("train_on", ["answers", "all"])
def test_no_cut_splits_an_image_and_none_is_scored(folder_of, train_on):
    encoder = seeing.encoder_of(folder_of("idefics3"), train_on=train_on)
    row = {"messages": [user(IMAGE), answer("One."), user(IMAGE), answer("Two.")], "images": [picture(0), picture(1)]}
    (whole,) = sequences_of(encoder, row)
    counts = set()
    for encoder.max_length in range(2, len(whole.tokens) + 1):
        for example in encoder.encode_document(read_document(row, "row 1")).examples:
            (cut,) = example.sequences
            assert len(cut.tokens) <= encoder.max_length
            assert not any(span.start < len(cut.tokens) < span.stop for span in whole.images)
            assert [each.digest for each in cut.images] == [s.digest for s in whole.images if s.start < len(cut.tokens)]
            assert cut.prefix_keys.tolist() == whole.prefix_keys[: len(cut.tokens)].tolist()
            assert cut.weights[1:].any()
            assert not cut.weights[cut.tokens == encoder.images.placeholder].any()
            counts.add(len(cut.images))
    assert {1, 2} <= counts


def test_a_pair_shares_its_image_unless_the_sides_have_their_own(encoder):
    row = {"prompt": "<image>Which?", "chosen": "This.", "rejected": "That.", "images": [picture(0)]}
    (shared,) = encoder.encode_document(read_document(row, "row 1")).examples
    assert shared.segments[1].start > shared.sequences[1].images[0].stop
    apart = row | {"rejected": "This.", "rejected_images": [picture(1)]}
    (example,) = encoder.encode_document(read_document(apart, "row 1")).examples
    assert example.segments[1].start == example.sequences[1].images[0].start


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [user({"type": "image", "image": picture(0)}, text("Which?"))], "chosen": "A.", "rejected": "A."},
        {"messages": [user(text("<image>Which?")), answer("A.")], "images": [picture(0)]},
        {"question": "Which?", "answer": "A.", "image": picture(0)},
    ],
)
def test_rejected_images_are_never_left_out(encoder, row):
    def sides(row):
        row |= {"rejected_images": [picture(1)]}
        (example,) = encoder.encode_document(read_document(row, "row 1")).examples
        return [(each.tokens.tolist(), [image.digest for image in each.images]) for each in example.sequences]

    chosen, rejected = sides(dict(row))
    assert chosen[1] != rejected[1]
    assert [chosen, rejected] == sides({"question": "Which?", "chosen": "A.", "rejected": "A.", "image": picture(0)})


def test_added_tokens_that_sound_like_images_stay_tokens(tmp_path):
    added = ["<revision>", "<img>", "<image_prompt>"]
    (tmp_path / "tokens.txt").write_text("\n".join(added))
    encoder = seeing.encoder_of(seeing.save_model(tmp_path / "model"), add_tokens=str(tmp_path / "tokens.txt"))
    (sequence,) = sequences_of(encoder, {"question": "Which?", "answer": "".join(added)})
    assert set(encoder.tokenizer.convert_tokens_to_ids(added)) <= set(sequence.tokens.tolist())


def test_a_prompt_gives_rewards_parts_and_can_be_begun(encoder):
    asked = user({"type": "image", "image": picture()}, text("What?"))
    prompt = prompt_of([asked], "row 1", encoder, LOCAL_FILES)
    assert prompt.given == [user(IMAGE, text("What?"))]
    begun = begun_prompt_of([asked, answer("It is")], "row 1", encoder)
    assert encoder.spelling(begun.tokens.tolist()) == encoder.spelling(prompt.tokens.tolist()) + "It is"
    assert [(each.start, each.digest) for each in begun.images] == [(prompt.images[0].start, prompt.images[0].digest)]


@pytest.mark.parametrize(
    ("family", "most", "expected"),
    [("qwen3_5", 9, 9), ("qwen3_5", 2, 1), ("gemma4", 100, 64), ("idefics3", 20, 20), ("idefics3", 19, 4)],
)
def test_the_cap_is_saved_with_the_processor(folder_of, tmp_path, family, most, expected):
    row = {"question": "What?", "answer": "Noise.", "image": picture(size=(100, 100))}
    open_model(str(folder_of(family)), EngineOptions(max_image_tokens=most)).write_files(tmp_path, None)
    shutil.copy(folder_of(family) / "config.json", tmp_path)
    capped = seeing.encoder_of(folder_of(family), max_image_tokens=most)
    (sequence,) = sequences_of(capped, row)
    processor = seeing.processor_of(tmp_path)
    saved = processor(text=[processor.image_token], images=[[row["image"]]], return_tensors="pt")
    placeholder = capped.images.placeholder
    assert (sequence.tokens == placeholder).sum() == (saved["input_ids"] == placeholder).sum() == expected
    assert torch.equal(sequence.images[0].inputs()["pixel_values"], saved["pixel_values"])

    def digest(folder, **options):
        return sequences_of(seeing.encoder_of(folder, **options), row)[0].images[0].digest

    assert digest(tmp_path) == digest(tmp_path, max_image_tokens=most) == sequence.images[0].digest
    assert digest(folder_of(family)) != sequence.images[0].digest


def test_the_cap_overrides_qwens_older_names(folder_of, tmp_path):
    shutil.copytree(folder_of("qwen3_vl"), tmp_path, dirs_exist_ok=True)
    settings = json.loads((path := tmp_path / "preprocessor_config.json").read_text())
    path.write_text(json.dumps(settings | {"size": None, "min_pixels": 16, "max_pixels": 4096}))
    row = {"question": "What?", "answer": "Noise.", "image": picture(size=(100, 100))}
    assert sequences_of(seeing.encoder_of(tmp_path, max_image_tokens=4), row)[0].images[0].grid == (1, 4, 4)


def test_a_cap_that_cannot_hold_is_refused(folder_of):
    with pytest.raises(UsageError, match=r"--max-image-tokens 3 is too low .* below 4 tokens"):
        seeing.encoder_of(folder_of("gemma3"), max_image_tokens=3)


def test_what_cannot_show_an_image_to_the_model_is_refused(folder_of, tmp_path):
    row = {"question": "What?", "answer": "Noise.", "image": picture()}
    with pytest.raises(UsageError, match=r"row 1 has an image, and .* takes only text.*--columns image="):
        sequences_of(text_encoder_of(tiny.tokenizer()), row)
    (template := tmp_path / "words.jinja").write_text(
        "{% for m in messages %}{{ m.content if m.content is string else m.content[-1].text }}<|im_end|>{% endfor %}"
    )
    with pytest.raises(UsageError, match=r"row 1: the chat template writes 0 of the chat's 1 image\b"):
        sequences_of(seeing.encoder_of(folder_of("qwen3_vl"), chat_template=str(template)), row)


def test_a_template_that_only_the_processor_has_is_used(folder_of, encoder, tmp_path):
    shutil.copytree(folder_of("qwen3_vl"), tmp_path, dirs_exist_ok=True)
    own = tmp_path / "chat_template.jinja"
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": own.read_text()}))
    own.write_text(tiny.CHATML)
    row = {"question": "What?", "answer": "Noise.", "image": picture()}
    assert np.array_equal(
        sequences_of(seeing.encoder_of(tmp_path), row)[0].tokens, sequences_of(encoder, row)[0].tokens
    )
