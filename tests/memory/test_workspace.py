"""The plan of cuDNN's workspace, against the micro-batches that the packer makes."""

from functools import cache

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from transformers import AutoConfig

from packtrain.batch import Example, Layout, Run
from packtrain.config.engine import EngineOptions
from packtrain.data.demand import Demand, blank_example, blank_group
from packtrain.data.packing import collate, pack
from packtrain.kernels import attention, backend
from packtrain.kernels.attention import cudnn
from packtrain.kernels.attention.contract import Scoring, Sizes
from packtrain.memory.footprint import footprint
from packtrain.memory.gpus import GPUS
from packtrain.memory.outline import Outline
from packtrain.memory.task import Setup, Task
from packtrain.memory.workspace import attention_workspace
from packtrain.models.graphs import TOKEN_MULTIPLE
from packtrain.parallel.ranks import Grid

MIB = 1 << 20
ALONE = Grid(1, 1, 1, 1)


@cache
def outline(key_heads=8, head_dim=128):
    heads = {"num_attention_heads": 32, "num_key_value_heads": key_heads, "head_dim": head_dim}
    config = AutoConfig.for_model("llama", hidden_size=4096, intermediate_size=14_336, num_hidden_layers=2, **heads)
    return Outline.of(config, EngineOptions(lora_r=16))


def task_of(examples, *, per_token=True, grid=ALONE, **shape):
    return Task(outline(**shape), Demand.of_steps([examples], per_token=per_token), GPUS["h100"], grid, 2)


def planned(task, limit, *, graphs=True):
    setup = Setup(limit, "blocks", 128, graphs)
    return attention_workspace(task, setup, task.padded(task.demand.trained.most_tokens(limit, 1), setup))


def sizes(key_heads=8, head_dim=128):
    return Sizes(32, key_heads, head_dim, torch.bfloat16, torch.device("cpu"))


def needed(examples, limit, *, per_token=True, key_heads=8):
    """The buffers in the header of cuDNN's front end, for the kernels that an H100 is given."""
    most, head = 0, 128
    for trees in pack(examples, limit, split=per_token)[0]:
        layout = collate(trees, TOKEN_MULTIPLE).layout
        kernel, tokens = attention.kernel_for(layout, sizes(key_heads), Scoring(1)), sum(r.length for r in layout.runs)
        if isinstance(kernel, cudnn.Lone):
            most = max(most, 32 * head * tokens * (4 + 2 + 2 if key_heads < 32 else 4))
        elif getattr(kernel, "with_cudnn", False):
            gathered = 0 if kernel.key_rows is None else len(kernel.key_rows)
            queries, keys = (next(2**n for n in range(13, 30) if 2**n >= each) for each in (tokens, gathered or tokens))
            sums = 4 * 32 * head * (queries + 2 * keys if key_heads < 32 else queries)
            most = max(most, sums + 4 * gathered * key_heads * head * 2)
    return most


@pytest.fixture(scope="module", autouse=True)
def hopper():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend, "is_tuned", lambda *_: True)
        patch.setattr(backend, "card", lambda _: backend.Card(9, 132))
        patch.setattr(backend, "uses_triton", lambda _: True)
        patch.setattr(cudnn, "_opened", lambda _: (1, None))
        yield


@pytest.mark.parametrize("key_heads", [8, 32])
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
        ([blank_group(6144, 7168, 2)], False),
        ([blank_group(7168, 7296, 8)], True),
    ],
)
def test_it_is_exact_for_full_micro_batches(examples, per_token, key_heads):
    task = task_of(examples, per_token=per_token, key_heads=key_heads)
    assert planned(task, 8192) == needed(examples, 8192, per_token=per_token, key_heads=key_heads)


@settings(max_examples=40)
@example([(3800, 0.083)], 3000, 16, 8192)  # padding takes the keys past the packer's limit
@example([(2400, 1)], 500, 4, 8192)  # a branch sees the whole trunk, so a tree is long before its sequences are
@given(
    st.lists(st.tuples(st.integers(1, 5000), st.floats(0, 1)), min_size=1, max_size=3),
    st.integers(100, 9000),
    st.sampled_from([2, 4, 16]),
    st.sampled_from([2048, 8192, 16_384]),
)
def test_it_covers_completions_that_end_early(prompts, longest, completions, limit):
    at_most = [blank_group(prompt, prompt + longest, completions) for prompt, _ in prompts]
    sampled = [blank_group(prompt, prompt + 1 + int(share * (longest - 1)), completions) for prompt, share in prompts]
    assert planned(task_of(at_most), limit) >= needed(sampled, limit)


def test_a_short_prompt_is_not_planned_as_gathered_for_every_completion():
    short, long = (planned(task_of([blank_group(prompt, 4000, 8)]), 8192) for prompt in (200, 2000))
    assert short < long / 3


def test_tensor_parallel_ranks_share_it():
    whole, half = (task_of([blank_example(4096)] * 2, grid=ALONE._replace(tensor=ranks)) for ranks in (1, 2))
    assert planned(whole, 8192, graphs=False) == 2 * planned(half, 8192, graphs=False) == 384 * MIB


def test_cudnn_is_not_given_a_head_size_for_which_it_ignores_the_bounds():
    layout = Layout((Run(-1, 0, 4096),))
    assert [attention.choose(layout, sizes(head_dim=each), Scoring(1)) for each in (112, 120)] == ["cudnn", "linked"]
    assert planned(task_of([blank_example(4096)], head_dim=120), 8192) == 0


@pytest.mark.parametrize(
    ("recompute", "graphs", "mib"), [("cheap", True, 0), ("blocks", False, 0), ("cheap", False, 384)]
)
def test_it_adds_to_the_peak_only_while_the_gates_inputs_are_held(recompute, graphs, mib):
    setup = Setup(8192, recompute, 64, graphs)
    short, long = (footprint(task_of([blank_example(n)] * (8192 // n)), setup) for n in (512, 4096))
    assert long["activations"] - short["activations"] == mib * MIB
