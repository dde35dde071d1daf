"""Steps on images in bf16, replayed from CUDA graphs."""

import pytest
import torch

from packtrain import Engine
from packtrain.data.packing import Tree, collate
from tests.support import oracle, vision
from tests.support.bf16 import flat

pytestmark = pytest.mark.gpu

SIZES = {"hidden_size": 128, "intermediate_size": 96, "num_attention_heads": 4, "head_dim": 32}
TEXT = {
    "qwen3_5": {"linear_num_value_heads": 8, "linear_key_head_dim": 32, "linear_value_head_dim": 16},
    "gemma4": {"global_head_dim": 64, "hidden_size_per_layer_input": 32},
}
TOWERS = {  # with heads of 64 and 72, as published
    "qwen3_5": {"hidden_size": 128, "out_hidden_size": 128},
    "qwen3_vl": {"hidden_size": 144, "out_hidden_size": 128},
}


def saved_in_bf16(folder, name):
    vision.load(
        vision.save_model(folder, name, TOWERS.get(name), **SIZES | TEXT.get(name, {})), torch.bfloat16
    ).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("name", "tower"),
    [("qwen3_5", "frozen"), ("qwen3_vl", "full"), ("gemma3", "frozen"), ("gemma4", "full"), ("smolvlm", "frozen")],
)
def test_a_step_is_as_accurate_as_eager_bf16(tmp_path, name, tower):
    """The second batch replays the first one's graphs, with its images in other rows."""
    folder, every = saved_in_bf16(tmp_path, name), vision.examples(name)
    engine = Engine(folder, learning_rate=0, vision_tower=tower, max_length=512)
    exact, eager = (vision.load(folder, dtype).cuda() for dtype in (torch.float32, torch.bfloat16))
    for examples in (every, every[:1] + every[2:]):
        loss, gradients = oracle.engine_loss_and_gradients(engine, examples)
        (true_loss, truth), (_, theirs) = (vision.loss_and_gradients(each, examples) for each in (exact, eager))
        assert oracle.error(loss, true_loss) < 5e-3
        trained = truth.keys() & gradients.keys()
        in_tower = set(filter(engine.model.in_vision_tower, trained))
        assert bool(in_tower) == (tower == "full")
        for names in filter(None, map(sorted, (trained - in_tower, in_tower))):
            ours, bound = (oracle.error(flat(each, names), flat(truth, names)) for each in (gradients, theirs))
            assert ours <= 2 * bound
    assert name == "smolvlm" or len(engine.model.graphs) > 0


def test_qwens_tower_never_makes_the_host_wait(tmp_path):
    engine = Engine(saved_in_bf16(tmp_path, "qwen3_vl"), max_length=512)
    model, batch = engine.model, collate([Tree(each, 0) for each in vision.examples("qwen3_vl")]).to(engine.device)
    with torch.no_grad():
        model.context(batch, model.embed(batch.tokens, batch.images))  # which loads and compiles
        model.vision.forget()
        torch.cuda.set_sync_debug_mode("error")
        try:
            model.context(batch, model.embed(batch.tokens, batch.images))
        finally:
            torch.cuda.set_sync_debug_mode("default")
