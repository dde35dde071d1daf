"""A second process on the trainer's GPU. The GPU's free memory is read, so nothing else should run on it."""

import threading
import time

import pytest
import torch
from transformers import AutoConfig

from packtrain import Engine, UsageError, attach
from packtrain.models.hf.weights import random_decoder
from tests.support import tiny
from tests.support.live import Other, digest, take_step

pytestmark = pytest.mark.gpu

SIZES = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 12, "head_dim": 128}
HEADS = {"num_attention_heads": 16, "num_key_value_heads": 8}
HALF_A_SECOND = 1 << 30  # in the GPU's cycles


@pytest.fixture(scope="module")
def others():
    """Started together, since importing torch takes most of their time. Neither has touched the GPU yet."""
    started = {"plain": Other("spawn")}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
        started["expandable"] = Other("spawn")
    yield started
    for each in started.values():
        each.kill()


def test_a_reader_sees_each_step_without_a_copy_and_its_death_stops_nothing(others, tmp_path, monkeypatch):
    config = AutoConfig.for_model("qwen3", vocab_size=tiny.VOCABULARY, **SIZES, **HEADS)
    model = random_decoder(config, torch.empty(0, dtype=torch.bfloat16, device="cuda"))
    trainer, reader = Engine(model, share_weights=tmp_path / "s", learning_rate=1e-3), others["plain"]
    size = sum(each.nbytes for each in model.parameters())
    assert size > 300e6
    take_step(trainer)
    torch.cuda.synchronize()

    free_before, _ = reader("card")
    reader("attach", tmp_path / "s")
    assert reader("look") == (1, digest(trainer))
    free, allocated = reader("card")
    print(f"weights {size:,}; the reader allocated {allocated:,}, and the GPU lost {free_before - free:,}")
    assert allocated < size / 100
    assert free_before - free < size / 4

    def late_on_the_card(*arguments, update=trainer.optimizer.step):
        torch.cuda._sleep(HALF_A_SECOND)  # the host is done with the step long before the GPU
        update(*arguments)

    monkeypatch.setattr(trainer.optimizer, "step", late_on_the_card)
    seen = {digest(trainer)}
    for updates in (2, 3):
        reader.start("look", after=updates - 1)
        take_step(trainer, updates)
        seen.add(now := digest(trainer))
        assert reader.result() == (updates, now)
    assert len(seen) == 3
    examples = tiny.documents([20, 9], 7)
    assert reader("logprobs", examples) == pytest.approx(torch.cat(trainer.logprobs(examples)).tolist(), abs=0.05)

    reader("detach")
    reader("attach", tmp_path / "s")
    assert reader("look") == (3, now)
    assert reader("hold") == 3
    start = time.monotonic()
    threading.Timer(1.5, reader.process.kill).start()
    assert "skipped" not in take_step(trainer, 4)
    assert 1.5 <= time.monotonic() - start < 20
    assert digest(trainer) != now
    trainer.close()


def test_expandable_segments_are_named_as_the_obstacle(others, model_folder, tmp_path):
    others["expandable"]("start_trainer", model_folder, tmp_path / "s")
    with pytest.raises(UsageError, match="without expandable_segments"):
        attach(tmp_path / "s")
