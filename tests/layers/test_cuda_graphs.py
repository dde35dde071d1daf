"""What a graph's two passes compute, with a stand-in for CUDA that runs them on replay. `tests/gpu` has real ones."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from packtrain import Engine
from packtrain.layers import cuda_graphs
from tests.support import oracle, tiny
from tests.support.routes import ON_GPU

pytestmark = pytest.mark.skipif(ON_GPU, reason="tests/gpu runs real graphs")


class Recording(TorchDispatchMode):
    """Like a capture, it fixes each operation with its tensors. It may not read a tensor's values on the host."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function is not torch.ops.aten._local_scalar_dense.default
        results = function(*args, **kwargs or {})
        if not function.is_view:
            self.calls.append((function, args, kwargs or {}, results))
        return results

    @torch.no_grad()
    def replay(self):
        for function, args, kwargs, fixed in self.calls:
            results = function(*args, **kwargs)
            for target, values in zip(pytree.tree_leaves(fixed), pytree.tree_leaves(results), strict=True):
                if isinstance(target, torch.Tensor):
                    target.data.copy_(values)


@contextmanager
def capturing():
    with torch.no_grad(), Recording() as recording:
        yield recording


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"recompute": "blocks"},
        {"lora_r": 4},
        {"lora_r": 4, "lora_modules_to_save": ["embed_tokens_per_layer"], "recompute": "blocks"},
        {"lora_r": 4, "lora_target_modules": ["layers.4.mlp.up_proj"]},
    ],
    ids=str,
)
def test_replays_give_the_gradients_of_a_model_with_an_entry_and_sides(tmp_path, monkeypatch, options):
    monkeypatch.setattr(cuda_graphs, "Pool", lambda: SimpleNamespace(capturing=capturing, counted=nullcontext))
    folder = tiny.save_model(tmp_path, "gemma4_text")
    graphed, eager = (Engine(folder, dtype="float32", learning_rate=0.01, **options) for _ in range(2))
    graphed.prepare()
    graphed.model.graphs = cuda_graphs.Graphs(graphed.model.stages)
    for engine in (graphed, eager):
        engine.forward_backward([tiny.tree(9, [4, 11])])
        engine.gradients.clear()  # unlike a capture, a recording computes
        engine.step(learning_rate=0)
    for seed in (1, 2):
        for engine in (graphed, eager):
            engine.forward_backward([tiny.tree(9, [4, 11], seed=seed)])
        assert oracle.error(graphed.gradients.flat, eager.gradients.flat) < 1e-6
        assert graphed.step() == pytest.approx(eager.step())
    assert len(graphed.model.graphs) == 1
