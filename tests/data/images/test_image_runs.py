"""From a file with images to a run."""

import json
import threading

import pytest
import torch
from PIL import Image

import packtrain
from packtrain.data.images.processing import ImageProcessor
from packtrain.errors import UsageError
from tests.support import seeing, tiny
from tests.support.runs import repeatable_metrics_of


@pytest.fixture
def options(tmp_path):
    model = seeing.save_model(tmp_path / "model")
    (tmp_path / "data").mkdir()
    for seed in range(8):
        seeing.picture(seed).save(tmp_path / f"data/{seed}.jpg")
    rows = [{"question": "Which?", "answer": str(seed), "image": f"{seed}.jpg"} for seed in range(8)]
    tiny.write_jsonl(tmp_path / "data/rows.jsonl", rows)
    return {"model": model, "data": tmp_path / "data", "batch_size": 2, "max_steps": 4, "max_image_tokens": 6}


def test_a_steps_images_are_asked_for_during_the_step_before(options, tmp_path, monkeypatch):
    decoded = []
    before_updates = []
    inputs, step = ImageProcessor.inputs, packtrain.Engine.step

    def recorded(self, source, digest):
        decoded.append(source.name)
        return inputs(self, source, digest)

    def step_after_decoding(self, *arguments, **more):
        for thread in threading.enumerate():
            if thread.name == "images":
                thread.join()
        before_updates.append(len(decoded))
        return step(self, *arguments, **more)

    monkeypatch.setattr(ImageProcessor, "inputs", recorded)
    monkeypatch.setattr(packtrain.Engine, "step", step_after_decoding)
    packtrain.sft(**options, output_dir=tmp_path / "run")
    assert before_updates == [4, 6, 8, 8]
    assert sorted(decoded) == [f"{seed}.jpg" for seed in range(8)]
    assert json.loads((tmp_path / "run/preprocessor_config.json").read_text())["size"]["longest_edge"] == 6 * 16


def test_an_engine_takes_rows_with_images(options):
    engine = packtrain.Engine(options["model"])
    row = {"question": "Which?", "answer": "This one."}
    path = options["data"] / "0.jpg"
    images = path, Image.open(path), options["data"] / "1.jpg"
    by_path, opened, other = engine.logprobs([row | {"image": image} for image in images])
    torch.testing.assert_close(by_path, opened)
    assert not torch.allclose(by_path[0], other[0], atol=1e-3)


def test_a_run_resumes_on_moved_images_and_not_on_changed_ones(options, tmp_path):
    options |= {"lora_r": 2, "lr_scheduler_type": "constant", "warmup_steps": 0}
    packtrain.sft(**options, output_dir=tmp_path / "whole")
    packtrain.sft(**options | {"max_steps": 2}, output_dir=tmp_path / "run", save_steps=2)
    original = (path := tmp_path / "data/3.jpg").read_bytes()
    seeing.picture(99).save(path)
    with pytest.raises(UsageError, match=r"one of its images .* has changed since .* was started"):
        packtrain.sft(**options, output_dir=tmp_path / "run", resume=True)
    path.write_bytes(original)
    options["data"] = options["data"].rename(tmp_path / "moved")
    packtrain.sft(**options, output_dir=tmp_path / "run", resume=True)
    assert repeatable_metrics_of(tmp_path / "run") == repeatable_metrics_of(tmp_path / "whole")
