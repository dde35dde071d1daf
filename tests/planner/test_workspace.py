"""The plan of cuDNN's workspace, against the micro-batches that the packer makes."""

from functools import cache

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from transformers import AutoConfig

from packtrain.batch import Example, Layout, Segment
from packtrain.config.engine import EngineOptions
from packtrain.data.packing import collate, pack
from packtrain.data.workload import Workload, blank_example, blank_group
from packtrain.distributed.mesh import MeshShape
from packtrain.layers.cuda_graphs import TOKEN_MULTIPLE
from packtrain.models.hf.spec import ModelSpec
from packtrain.models.summary import ModelSummary
from packtrain.ops import attention, backend
from packtrain.ops.attention import cudnn
from packtrain.ops.attention.contract import AttentionParams, Sizes
from packtrain.planner.gpus import GPUS
from packtrain.planner.memory_model import footprint
from packtrain.planner.task import MemoryConfig, Task
from packtrain.planner.workspace import worst_batch

MIB = 1 << 20
ALONE = MeshShape(1, 1, 1, 1)


@cache
def summary(num_kv_heads=8, head_dim=128):
    heads = {"num_attention_heads": 32, "num_key_value_heads": num_kv_heads, "head_dim": head_dim}
    config = AutoConfig.for_model("llama", hidden_size=4096, intermediate_size=14_336, num_hidden_layers=2, **heads)
    return ModelSummary.of(ModelSpec(config), EngineOptions(lora_r=16))


def task_of(examples, *, per_token=True, mesh=ALONE, **shape):
    return Task(summary(**shape), Workload.of_steps([examples], per_token=per_token), GPUS["h100"], mesh, 2)


def planned(task, limit, *, graphs=True):
    memory_config = MemoryConfig(limit, "blocks", 128, graphs)
    tokens = task.padded(task.workload.trained.most_tokens(limit, 1), memory_config)
    worst = worst_batch(task, memory_config, tokens)
    return max(each.workspace_bytes(worst) for each in task.summary.sublayers(task.mesh.tensor))


def sizes(num_kv_heads=8, head_dim=128):
    return Sizes(32, num_kv_heads, head_dim, torch.bfloat16, torch.device("cpu"))


def needed(examples, limit, *, per_token=True, num_kv_heads=8):
    """The buffers in the header of cuDNN's front end, for the kernels that an H100 is given."""
    most, head = 0, 128
    for trees in pack(examples, limit, split=per_token)[0]:
        layout = collate(trees, TOKEN_MULTIPLE).layout
        kernel, tokens = (
            attention.kernel_for(layout, sizes(num_kv_heads), AttentionParams(1)),
            sum(r.length for r in layout.segments),
        )
        if isinstance(kernel, cudnn.Dense):
            most = max(most, 32 * head * tokens * (4 + 2 + 2 if num_kv_heads < 32 else 4))
        elif getattr(kernel, "with_cudnn", False):
            gathered = 0 if kernel.key_rows is None else len(kernel.key_rows)
            queries, keys = (next(2**n for n in range(13, 30) if 2**n >= each) for each in (tokens, gathered or tokens))
            sums = 4 * 32 * head * (queries + 2 * keys if num_kv_heads < 32 else queries)
            most = max(most, sums + 4 * gathered * num_kv_heads * head * 2)
    return most


@pytest.fixture(scope="module", autouse=True)
def hopper():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend, "has_fast_path", lambda device, _: device.type != "meta")
        patch.setattr(backend, "gpu_properties", lambda _: backend.GpuProperties(9, 132))
        patch.setattr(backend, "uses_triton", lambda tensor: not tensor.is_meta)
        patch.setattr(cudnn, "_opened", lambda _: (1, None))
        yield


@pytest.mark.parametrize("num_kv_heads", [8, 32])
@pytest.mark.parametrize(
    ("examples", "per_token"),
    [
        ([blank_example(400)] * 20, True),
        ([blank_example(8192)], True),
        ([blank_example(20_000)], True),
        ([blank_example(4096)] * 2, True),
        ([blank_example(8192), blank_example(5000)], True),
        ([blank_example(4096, 2)], True),
        ([Example.joined([blank_example(8192), blank_example(5000)])], True),
        ([blank_example(256, 32)], True),
        ([blank_group(24_576, 28_672, 2)], False),
    ],
)
def test_it_is_exact_for_full_micro_batches(examples, per_token, num_kv_heads):
    task = task_of(examples, per_token=per_token, num_kv_heads=num_kv_heads)
    assert planned(task, 8192) == needed(examples, 8192, per_token=per_token, num_kv_heads=num_kv_heads)


@pytest.mark.parametrize("num_kv_heads", [8, 32])
def test_it_is_exact_for_a_tree_that_is_split_by_its_keys(num_kv_heads):
    examples = [blank_group(28_672, 29_184, 8)]
    task = task_of(examples, num_kv_heads=num_kv_heads)
    assert planned(task, 32_768) == needed(examples, 32_768, num_kv_heads=num_kv_heads)


@settings(max_examples=40)
@example([(15_200, 0.083)], 12_000, 16, 32_768)  # padding takes the keys past the packer's limit
@example([(9600, 1)], 2000, 4, 32_768)  # a branch sees the whole trunk, so a tree is long before its sequences are
@given(
    st.lists(st.tuples(st.integers(1, 20_000), st.floats(0, 1)), min_size=1, max_size=3),
    st.integers(100, 18_000),
    st.sampled_from([2, 4, 16]),
    st.sampled_from([2048, 8192, 32_768]),
)
def test_it_covers_completions_that_end_early(prompts, longest, completions, limit):
    at_most = [blank_group(prompt, prompt + longest, completions) for prompt, _ in prompts]
    sampled = [blank_group(prompt, prompt + 1 + int(share * (longest - 1)), completions) for prompt, share in prompts]
    assert planned(task_of(at_most), limit) >= needed(sampled, limit)


def test_a_short_prompt_is_not_planned_as_gathered_for_every_completion():
    short, long = (planned(task_of([blank_group(prompt, 16_000, 8)]), 32_768) for prompt in (800, 8000))
    assert short < long / 3


def test_tensor_parallel_ranks_share_it():
    whole, half = (task_of([blank_example(4096)] * 2, mesh=ALONE._replace(tensor=ranks)) for ranks in (1, 2))
    assert planned(whole, 8192, graphs=False) == 2 * planned(half, 8192, graphs=False) == 384 * MIB


def test_cudnn_is_not_given_a_head_size_for_which_it_ignores_the_bounds():
    layout = Layout((Segment(-1, 0, 4096),))
    assert [attention.choose(layout, sizes(head_dim=each), AttentionParams(1)) for each in (112, 120)] == [
        "cudnn",
        "tree",
    ]
    assert planned(task_of([blank_example(4096)], head_dim=120), 8192) == 0


@pytest.mark.parametrize(
    ("recompute", "graphs", "mib"), [("cheap", True, 0), ("blocks", False, 0), ("cheap", False, 384)]
)
def test_it_adds_to_the_peak_only_while_the_gates_inputs_are_held(recompute, graphs, mib):
    memory_config = MemoryConfig(8192, recompute, 64, graphs)
    short, long = (footprint(task_of([blank_example(n)] * (8192 // n)), memory_config) for n in (512, 4096))
    assert long["activations"] - short["activations"] == mib * MIB
