"""A step through the engine equals a plain transformers loop over the same examples."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from packtrain import Engine, Example
from packtrain.data.packing import Tree, collate
from packtrain.layers.branch import added
from packtrain.layers.cuda_graphs import chained
from packtrain.layers.norm import NormSpec
from packtrain.layers.tape import Tape
from packtrain.models.decoder import Decoder
from packtrain.models.families import FAMILIES
from packtrain.models.families.architecture import Architecture
from packtrain.models.families.builders import attention_specs, stack
from packtrain.ops import head
from tests.support import offloading, oracle, shrinking, tiny
from tests.support.routes import ON_GPU, Route


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0, **parameters}}


ORIGINAL = {"original_max_position_embeddings": 24}
WINDOW = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}
LONGROPE = rope("longrope", short_factor=[1, 1.2, 1.5, 2], long_factor=[2, 3, 5, 8], **ORIGINAL)
GEMMA = {"sliding_window": 6, "query_pre_attn_scalar": 11, "final_logit_softcapping": 7.0}
GEMMA_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
    "full_attention": {"rope_type": "linear", "rope_theta": 500.0, "factor": 8.0},
}
GRANITE = {"embedding_multiplier": 12, "residual_multiplier": 0.22, "attention_multiplier": 0.2, "logits_scaling": 0.7}
OLMO3 = {
    "sliding_window": 6,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_scaling": {"rope_type": "yarn", "factor": 8.0, "attention_factor": 1.2, **ORIGINAL},
}
QWEN3_5_TIED = {"tie_word_embeddings": True, "linear_num_value_heads": 2, "linear_conv_kernel_dim": 2}
QWEN3_5_TIED |= {"attention_bias": True} | rope("yarn", factor=4.0, partial_rotary_factor=0.5, **ORIGINAL)
ROUTER_LOSS = {"output_router_logits": True, "router_aux_loss_coef": 0.7}
MODELS = {
    "llama": ("llama", {}),
    "llama tied": ("llama", {"tie_word_embeddings": True}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 6}),
    "linear rope": ("llama", rope("linear", factor=4.0)),
    "llama3 rope": ("llama", rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL)),
    "yarn rope": ("llama", rope("yarn", factor=4.0, **ORIGINAL)),
    "dynamic rope": ("llama", rope("dynamic", factor=4.0) | {"max_position_embeddings": 24}),
    "longrope": ("llama", LONGROPE),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen2 with a window": ("qwen2", WINDOW),
    "qwen3": ("qwen3", {}),
    "qwen3 with a window and biases": ("qwen3", WINDOW | {"attention_bias": True}),
    "mistral": ("mistral", {"sliding_window": 6}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "attention_bias": True}),
    "gemma3": ("gemma3_text", GEMMA | {"sliding_window_pattern": 2, "rope_parameters": GEMMA_ROPES}),
    "phi3": ("phi3", {"sliding_window": 6}),
    "phi3 with longrope": ("phi3", LONGROPE | ORIGINAL),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 6}),
    "granite": ("granite", GRANITE),
    "phi4-mini": (
        "phi3",
        rope("longrope", short_factor=[1, 1.2, 2], long_factor=[2, 3, 8], partial_rotary_factor=0.75, **ORIGINAL)
        | ORIGINAL,
    ),
    "lfm2": ("lfm2", {"num_hidden_layers": 3}),
    "lfm2 with biases": ("lfm2", {"conv_bias": True, "conv_L_cache": 4, "block_auto_adjust_ff_dim": False}),
    "qwen3.5": ("qwen3_5_text", {"num_hidden_layers": 3}),
    "qwen3.5 tied": ("qwen3_5_text", QWEN3_5_TIED),
    "olmo2": ("olmo2", {"attention_bias": True}),
    "olmo3": ("olmo3", OLMO3),
    "multimodal gemma3": ("gemma3", GEMMA | {"sliding_window_pattern": 2, "rope_parameters": GEMMA_ROPES}),
    "gemma4 E": ("gemma4_text", {}),
    "gemma4 E untied with biases": ("gemma4_text", {"attention_bias": True, "tie_word_embeddings": False}),
    "gemma4 dense": ("gemma4_text", tiny.GEMMA_4_DENSE),
    "gemma4 sharing keys that are values": ("gemma4_text", {"attention_k_eq_v": True, "num_global_key_value_heads": 3}),
    "multimodal gemma4": ("gemma4", {}),
    "gemma4 unified": ("gemma4_unified_text", {}),
    "multimodal gemma4 unified": ("gemma4_unified", {"use_bidirectional_attention": "vision"}),
    "qwen3 moe": ("qwen3_moe", {}),
    "qwen3 moe with dense layers": (
        "qwen3_moe",
        WINDOW
        | ROUTER_LOSS
        | {"num_hidden_layers": 6, "decoder_sparse_step": 2, "mlp_only_layers": [3], "norm_topk_prob": False},
    ),
    "qwen3.5 moe": ("qwen3_5_moe_text", ROUTER_LOSS),
    "mixtral": ("mixtral", ROUTER_LOSS | {"sliding_window": 6}),
    "glm4 moe": ("glm4_moe", {"num_hidden_layers": 3, "attention_bias": True, "use_qk_norm": True}),
    "glm4 moe without groups": (
        "glm4_moe",
        {"n_group": 1, "topk_group": 1, "norm_topk_prob": False, "n_shared_experts": 2},
    ),
    "gpt-oss": ("gpt_oss", ROUTER_LOSS),
    "gemma4 with experts": ("gemma4_text", tiny.GEMMA_4_EXPERTS),
    "gemma4 E with experts": ("gemma4", tiny.GEMMA_4_EXPERTS | {"hidden_size_per_layer_input": 10}),
}


def examples():
    padded = Example.of(([5, 2, 7, 2, 9], [1] * 5))  # 2 is the padding token, whose lookup has no gradient
    # In order of length: transformers' dynamic rotary embedding remembers the longest sequence so far.
    return [padded, *tiny.documents([2, 13]), tiny.tree(9, [4, 11, 20]), *tiny.documents([40], seed=1)]


@pytest.mark.parametrize("name", MODELS)
def test_a_step_equals_transformers_for_any_micro_batch_size(tmp_path, name):
    family, overrides = MODELS[name]
    folder = tiny.save_model(tmp_path, family, **overrides)
    expected = oracle.loss_and_gradients(oracle.load(folder), examples())
    for tokens, recompute in [(1, "cheap"), (37, "blocks"), (4096, "cheap"), (50, "offload")]:
        engine = Engine(folder, dtype="float32", micro_batch_tokens=tokens, recompute=recompute)
        assert isinstance(engine.model, Decoder)
        with offloading.small_tiles():
            oracle.assert_same_step(oracle.engine_loss_and_gradients(engine, examples()), expected)


def test_a_new_family_is_one_entry(tmp_path, monkeypatch):
    def gemma(config):
        norm = NormSpec(config.rms_norm_eps, offset=1.0)
        layers = stack(config, attention_specs(config, norm), norm=norm)
        return Architecture(layers, embedding_scale=config.hidden_size**0.5)

    monkeypatch.setitem(FAMILIES, "gemma", gemma)
    engine = Engine(folder := shrinking.save_model(tmp_path, "gemma"), dtype="float32")
    assert isinstance(engine.model, Decoder)
    expected = oracle.loss_and_gradients(oracle.load(folder), examples())
    oracle.assert_same_step(oracle.engine_loss_and_gradients(engine, examples()), expected)


@pytest.mark.skipif(ON_GPU, reason="tests/gpu runs the kernels natively")
@pytest.mark.parametrize(
    ("name", "recompute"),
    [
        ("llama tied", False),
        *(
            pytest.param(name, True, marks=pytest.mark.slow)
            for name in ("gemma2", "gemma3", "gemma4 E", "qwen3.5 tied")
        ),
    ],
)
def test_a_step_through_the_triton_kernels_equals_transformers(tmp_path, monkeypatch, name, recompute):
    Route("hopper").select(monkeypatch)
    family, overrides = MODELS[name]
    folder, few = tiny.save_model(tmp_path, family, **overrides), [tiny.tree(3, [2, 4])]
    actual = oracle.engine_loss_and_gradients(Engine(folder, gradient_checkpointing=recompute), few)
    oracle.assert_same_step(actual, oracle.loss_and_gradients(oracle.load(folder), few))


def test_a_tree_equals_its_separate_sequences_with_the_trunk_computed_once(model_folder):
    tree, rows = tiny.tree(30, [5, 8]), []
    engine = Engine(model_folder, dtype="float32")
    engine.model.layers[0].register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    shared = oracle.engine_loss_and_gradients(engine, [tree])
    separate = oracle.engine_loss_and_gradients(engine, [Example.of(sequence) for sequence in tree.sequences])
    oracle.assert_same_step(shared, separate, 1e-5)
    assert rows == [30 + 5 + 8, 35 + 38]


def test_editing_one_document_leaves_the_next_ones_logprobs_alone(model_folder):
    engine = Engine(model_folder, dtype="float32")
    (first, second), (edited,) = tiny.documents([20, 12]), tiny.documents([20], seed=1)
    before, after = engine.logprobs([first, second]), engine.logprobs([edited, second])
    assert before[0].sum() != after[0].sum()
    assert torch.equal(before[1], after[1])


def test_padding_changes_nothing(model_folder):
    engine, trees = Engine(model_folder, dtype="float32"), [Tree(tiny.tree(9, [4, 11]), 0)]
    results = []
    for multiple in (1, 64):
        batch = collate(trees, multiple).to(engine.device)
        loss = batch.scored.sequence_sums(engine.model(batch)[0]).square().sum()
        results.append([loss, *torch.autograd.grad(loss, list(engine.model.parameters()))])
    assert max(map(oracle.error, *results)) < 1e-5


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.elements = max(self.elements, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def test_the_full_logits_never_exist_and_the_head_sees_only_scored_rows(tmp_path, monkeypatch):
    for name in ("CPU_SCRATCH_BYTES", "GPU_SCRATCH_BYTES"):
        monkeypatch.setattr(head, name, 4 << 20)
    folder = tiny.save_model(tmp_path, "llama", vocab_size=20_000, hidden_size=12, tie_word_embeddings=True)
    engine, documents, rows = Engine(folder, dtype="float32"), tiny.documents([200] * 3), []
    engine.prepare()
    engine.model.head.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    with LargestTensor() as largest:
        engine.forward_backward(documents)
    assert rows == [sum(example.num_scored for example in documents)]
    assert 20_000 < largest.elements < rows[0] * 20_000 / 8


def test_each_level_of_recomputation_keeps_less_and_gives_the_same_step(tmp_path):
    folder, documents = tiny.save_model(tmp_path, "qwen3"), tiny.documents([101])

    def run(level):
        engine, saved = Engine(folder, dtype="float32", recompute=level), []
        engine.model.layers[0].register_forward_hook(lambda _, __, out: saved.extend(out.grad_fn.saved_tensors))
        step = oracle.engine_loss_and_gradients(engine, documents)
        return sum(each.numel() for each in saved if each is not None), step

    kept, steps = zip(*map(run, ["nothing", "cheap", "blocks"]), strict=True)
    assert 0.75 * kept[0] > kept[1] > 4 * kept[2]
    assert kept[2] == 101 * Engine(folder).model.config.hidden_size
    for step in steps[1:]:
        oracle.assert_same_step(step, steps[0], 1e-6)


@pytest.mark.parametrize("first", [0, 2])
@pytest.mark.parametrize("level", ["nothing", "cheap", "blocks"])
@pytest.mark.parametrize("name", ["qwen3", "gemma2", "granite", "olmo2"])
@torch.no_grad()
def test_stages_chained_for_a_cuda_graph_give_and_keep_the_same(tmp_path, name, level, first):
    family, overrides = MODELS[name]
    folder = tiny.save_model(tmp_path, family, **overrides | {"num_hidden_layers": 4})
    model = Engine(folder, dtype="float32", recompute=level).model
    batch = collate([Tree(tiny.tree(9, [4, 11]), 0)]).to(model.device)
    expected = residual = model.embed_tokens(batch.tokens)
    stages, context, plain, tape = model.stages, model.context(batch, residual), Tape(), Tape()
    for index, stage in enumerate(stages):
        expected = added(
            *stage.taped_forward(expected, None, context, plain if index >= first else Tape(records=False))
        )
    found = chained(stages, residual, context, tape, first)
    torch.testing.assert_close([found, *tape.saved], [expected, *plain.saved], rtol=0, atol=0)
    if level == "blocks":  # the first block's input is the caller's, and the last is the norm's
        assert len({each.untyped_storage().data_ptr() for each in tape.saved[first == 0 : -2]}) == 1


def test_a_second_backward_pass_is_refused_since_the_first_overwrites_its_tensors(model_folder):
    engine = Engine(model_folder, dtype="float32")
    loss = engine.model(collate([Tree(tiny.tree(9, [4, 11]), 0)]).to(engine.device)).logprobs.sum()
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match=r"only once|inplace"):
        loss.backward()


class Matmuls(TorchDispatchMode):
    def __init__(self, weight):
        super().__init__()
        self.address, self.count = weight.data_ptr(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += "mm" in function.__name__ and args[-1].data_ptr() == self.address
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("lora_r", [None, 2])
def test_recomputation_skips_a_blocks_last_matmul(model_folder, lora_r):
    engine = Engine(model_folder, dtype="float32", gradient_checkpointing=True, lora_r=lora_r)
    mlp = engine.model.layers[0].mlp
    with Matmuls(mlp.gate_up.weight) as first, Matmuls(mlp.down.weight) as last:
        engine.forward_backward(tiny.documents([10]))
    assert (first.count, last.count) == (3, 2)
