"""Mixtures of experts in bf16, with the router loss on: the fast path, CUDA graphs and decoding."""

import re
from types import SimpleNamespace

import pytest
import torch

from packtrain import Engine, Sampler
from tests.support import mixtures, oracle, tiny
from tests.support.bf16 import assert_as_accurate_as_eager
from tests.support.generation import prompts_of

pytestmark = pytest.mark.gpu

HIDDEN = 192
SIZES = {"hidden_size": HIDDEN, "intermediate_size": 256, "num_hidden_layers": 3, "head_dim": 64}
EXPERTS = {"moe_intermediate_size": 96}
MODELS = {
    "qwen3_moe": EXPERTS,
    "qwen3_5_moe_text": EXPERTS
    | {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    | {"shared_expert_intermediate_size": 64},
    "mixtral": {},
    "gpt_oss": {"sliding_window": 40, "swiglu_limit": 7.0},  # rounding would flip the gradient of a frequent clamp
    "glm4_moe": EXPERTS,
    "gemma4_text": EXPERTS
    | {"head_dim": 256, "global_head_dim": 512, "sliding_window": 40}
    | {"layer_types": ["sliding_attention", "sliding_attention", "full_attention"]},
}
EXAMPLES = [*tiny.documents([2, 300, 77]), tiny.tree(90, [40, 1, 130])]
PROMPTS = prompts_of([1, 16, 17, 90, 5, 33])
SAMPLING = {"max_new_tokens": 30, "num_generations": 2, "seed": 1, "ignore_eos": True}


@torch.no_grad()
def route_without_ties(model):
    """Rounding flips a near-tie, which would drown all other errors. So each token carries its choice of experts.

    The choice lies in the residual's first columns, which the routers read and no branch writes. No token chooses the
    last expert.
    """
    config = model.config
    experts = getattr(config, "num_experts", None) or config.num_local_experts
    top_k = getattr(config, "top_k_experts", None) or config.num_experts_per_tok
    offsets = torch.arange(experts) - torch.arange(tiny.VOCABULARY)[:, None] % (experts - top_k)
    embeddings = model.get_input_embeddings()
    signs = torch.where((offsets >= 0) & (offsets < top_k), 1, -1)
    embeddings.weight[:, :experts] = 4 * signs / getattr(embeddings, "embed_scale", 1)
    for name, parameter in model.named_parameters():
        if any(part in name for part in ("o_proj", "out_proj", "down_proj")):
            parameter.narrow(parameter.shape.index(HIDDEN), 0, experts).zero_()
        elif parameter.shape == (HIDDEN,):  # a norm's weight
            parameter[:experts] = parameter.mean().round()
        elif parameter.shape == (experts, HIDDEN):  # a router's
            parameter.mul_(0.1).diagonal().add_(0.7)
    return model


@pytest.fixture(scope="module", params=MODELS)
def folder(request, tmp_path_factory):
    model = tiny.model(request.param, **mixtures.settings(request.param) | SIZES | MODELS[request.param])
    for parameter in route_without_ties(model).parameters():  # GLM's buffer stays in fp32
        parameter.data = parameter.data.bfloat16()
    model.save_pretrained(folder := tmp_path_factory.mktemp(request.param))
    tiny.tokenizer().save_pretrained(folder)
    return folder


def pooled(step):
    """Joins each vector's gradients over the layers. A router's has so few large entries that its error is luck."""
    loss, gradients = step
    parts = {}
    for name, gradient in sorted(gradients.items()):
        is_vector = gradient.squeeze().ndim == 1  # as a shared expert's gate is too
        parts.setdefault(re.sub(r"\.\d+\.", ".*.", name) if is_vector else name, []).append(gradient)
    return loss, {name: torch.cat(each) for name, each in parts.items()}


POOLED = SimpleNamespace(load=oracle.load, loss_and_gradients=lambda *given: pooled(oracle.loss_and_gradients(*given)))


@pytest.mark.parametrize(
    "options",
    [{}, {"cuda_graphs": False, "recompute": "nothing"}, {"micro_batch_tokens": 100, "recompute": "blocks"}],
    ids=["graphs", "launches", "recomputed"],
)
def test_a_step_equals_transformers_to_bf16_rounding(folder, options):
    actual = oracle.engine_loss_and_gradients(Engine(folder, dtype="bfloat16", **options), EXAMPLES)
    assert_as_accurate_as_eager(pooled(actual), folder, EXAMPLES, POOLED)


def test_neither_the_warm_up_nor_a_capture_nor_padding_counts_in_the_load(folder):
    engine, reference = Engine(folder, dtype="bfloat16"), oracle.load(folder)
    for examples in (EXAMPLES, tiny.documents([3]), EXAMPLES):
        engine.forward_backward(examples)
        counted = engine.gradients.expert_load.cpu()
        assert torch.equal(counted[counted.any(1)], mixtures.expert_load(reference, examples))
        engine.step(learning_rate=0)


@pytest.mark.parametrize("recompute", ["nothing", "blocks"])
def test_replays_equal_launches_bit_for_bit_as_the_routing_changes(folder, recompute):
    options = {"learning_rate": 1e-3, "full_determinism": True, "recompute": recompute}
    graphed, eager = Engine(folder, **options), Engine(folder, **options)
    eager.model.graphs = None  # which keeps the padding, and so cuBLAS's choice of kernels
    for seed, lengths in enumerate([[100, 90], [2], [30] * 7, [300, 2, 77], [40, 200]]):
        for engine in (graphed, eager):
            engine.forward_backward(tiny.documents(lengths, seed=seed))
        assert torch.equal(graphed.gradients.flat, eager.gradients.flat)
        assert graphed.step() == eager.step()
    assert len(graphed.model.graphs) > 0


@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_the_host_waits_only_for_a_steps_metrics(folder, cuda_graphs):
    engine = Engine(folder, cuda_graphs=cuda_graphs)
    engine.forward_backward(EXAMPLES)
    engine.step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        engine.forward_backward(EXAMPLES)
        engine.step(meanwhile=lambda: torch.cuda.set_sync_debug_mode("default"))
    finally:
        torch.cuda.set_sync_debug_mode("default")


@torch.no_grad()
def test_sampled_scores_are_as_accurate_as_eager_bf16(folder):
    engine = Engine(folder, dtype="bfloat16")
    found = Sampler(engine).generate(PROMPTS, **SAMPLING)

    def by_transformers(dtype):
        model = oracle.load(folder, dtype).to(engine.device)
        whole = (oracle.token_logprobs(model, PROMPTS[each.request] + each.token_ids) for each in found)
        return torch.cat([each[-SAMPLING["max_new_tokens"] :] for each in whole])

    ours, exact = [value for each in found for value in each.logprobs], by_transformers(torch.float32)
    assert oracle.error(ours, exact) <= 2 * oracle.error(by_transformers(torch.bfloat16), exact)


def test_decoding_graphs_equal_launches_and_follow_the_weights(folder):
    engine, seen = Engine(folder, learning_rate=0.01), []
    graphed, eager = Sampler(engine), Sampler(engine)
    eager._queue._runner._graph = lambda _, step: type("Launches", (), {"replay": step})
    for _ in range(2):
        found = [[each.logprobs for each in sampler.generate(PROMPTS, **SAMPLING)] for sampler in (graphed, eager)]
        assert found[0] == found[1]
        assert found[0] not in seen
        seen.append(found[0])
        engine.forward_backward(EXAMPLES)
        engine.step()
    assert graphed._queue._runner._graphs
