"""Steps and sampling on images in bf16, replayed from CUDA graphs."""

import numpy as np
import pytest
import torch

from packtrain import Engine, Example, Sampler
from packtrain.data.packing import Tree, collate
from packtrain.data.prompts import Prompt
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


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_vl", "gemma3", "gemma4", "smolvlm"])
def test_sampling_is_as_accurate_as_eager_bf16(tmp_path, name):
    """Text comes first, so a graph without Qwen's rotary offsets exists when the images arrive."""
    folder, prompts = saved_in_bf16(tmp_path, name), [each for some in vision.examples(name) for each in some.sequences]
    prompts = [Prompt(each.tokens, "", {}, "The prompt", images=each.images) for each in prompts]
    engine = Engine(folder, micro_batch_tokens=32, max_length=512)
    sampler, settings = (
        Sampler(engine),
        {"max_new_tokens": 24, "ignore_eos": True, "stop_token_ids": [vision.IMAGE_TOKEN]},
    )
    sampler.generate(prompts[:1] * len(prompts), **settings)
    ours, sampled = [], []
    for prompt, completion in zip(prompts, sampler.generate(prompts, seed=0, **settings), strict=True):
        if own := [each for each in completion.token_ids if each != vision.IMAGE_TOKEN]:  # transformers refuses it
            ours += completion.logprobs[: len(own)]
            weights = [0] * len(prompt.tokens) + [1] * len(own)
            sampled.append(Example.of(prompt.sequence(np.append(prompt.tokens, own), weights)))
    exact, eager = (
        vision.logprobs(vision.load(folder, dtype).to(engine.device), sampled)
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert oracle.error(torch.tensor(ours), exact) <= 2 * oracle.error(eager, exact)
