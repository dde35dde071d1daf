"""Steps replayed from CUDA graphs."""

import pytest
import torch

from packtrain import Engine, Objective
from packtrain.ops import attention
from packtrain.ops.attention.gathered import Gathered
from packtrain.ops.graph_pool import Peak
from packtrain.planner.gpu_memory import peak_memory
from tests.support import oracle, tiny
from tests.support.bf16 import assert_as_accurate_as_eager

pytestmark = pytest.mark.gpu

SIZES = {"hidden_size": 192, "intermediate_size": 528, "num_hidden_layers": 3, "head_dim": 64}
LENGTHS = [[100, 90], [30] * 7, [300, 2, 77], [40, 200], [3] * 70, [500, 400, 124], [256], [310, 60]]


@pytest.fixture
def folder(tmp_path):
    tiny.model("qwen3", **SIZES).bfloat16().save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def changing_steps():
    for seed, lengths in enumerate(LENGTHS):
        yield tiny.documents(lengths, seed=seed)
    yield [tiny.tree(90, [40, 1, 130])]
    yield [tiny.tree(60, [9, 100]), *tiny.documents([150])]


@pytest.mark.parametrize("options", [{}, {"recompute": "blocks"}, {"lora_r": 8, "lora_dropout": 0.1}])
def test_replays_equal_launches_bit_for_bit_as_batches_and_weights_change(folder, options):
    options = options | {"learning_rate": 1e-3, "full_determinism": True}
    graphed, eager = Engine(folder, **options), Engine(folder, **options)
    eager.model.graphs = None  # which keeps the padding, and so cuBLAS's choice of kernels
    for _ in range(2):
        before = len(graphed.model.graphs)
        for examples in changing_steps():
            assert all(map(torch.equal, graphed.logprobs(examples), eager.logprobs(examples)))
            for engine in (graphed, eager):
                engine.forward_backward(examples)
            assert torch.equal(graphed.gradients.flat, eager.gradients.flat)
            assert graphed.step() == eager.step()
    assert before <= len(graphed.model.graphs) == 8  # four shapes, with gradients and without


@pytest.mark.parametrize("with_cudnn", [False, True])
def test_gathered_keys_replay_too(folder, with_cudnn, monkeypatch):
    if with_cudnn:
        pytest.importorskip("cudnn")
    monkeypatch.setattr(attention, "_planned", lambda *known: Gathered.plan(*known[:2], with_cudnn=with_cudnn))
    engine = Engine(folder, learning_rate=0)
    for examples in [*changing_steps()][-3:] * 2:
        assert_as_accurate_as_eager(oracle.engine_loss_and_gradients(engine, examples), folder, examples)
        engine.step()
    assert len(engine.model.graphs) == 2  # one for the documents, and one for both trees


def test_a_step_that_captures_has_the_peak_of_one_that_replays(folder):
    engine, examples, peak = Engine(folder, learning_rate=0), tiny.documents([500] * 16), Peak(torch.device("cuda"))
    peaks = []
    for number in range(3):
        if number == 1:  # the first step also compiled
            engine.release()
            peak.take()
        engine.forward_backward(examples)
        engine.step()
        peaks.append(peak.take())
    assert peaks[1] == pytest.approx(peaks[2], rel=0.02)
    engine.forward_backward(examples)
    assert peaks[2] == pytest.approx(peak_memory(engine.device)["peak_allocated_bytes"], rel=0.05)


def test_the_next_steps_graphs_are_captured_while_this_one_ends(folder):
    engine, (first, second) = Engine(folder, learning_rate=0), map(tiny.documents, ([400], [100, 90]))
    engine.forward_backward(first)
    packed = engine.pack(second)
    engine.step(meanwhile=lambda: engine.anticipate(packed))
    assert len(engine.model.graphs) == 2
    count = sum(example.num_scored for example in second)
    assert_as_accurate_as_eager(oracle.engine_loss_and_gradients(engine, packed, count=count), folder, second)
    assert len(engine.model.graphs) == 2


def test_an_objective_may_score_while_its_backward_pass_is_awaited(folder):
    engine, examples = Engine(folder), tiny.documents([100, 90])

    def gradient(between):
        engine.forward_backward(examples, Objective(lambda logprobs, _: (between(), logprobs.sum())[1], lambda _: 1))
        found = engine.gradients.flat.clone()
        engine.step(0.0)
        return found

    assert oracle.error(gradient(lambda: engine.logprobs(tiny.documents([200], seed=5))), gradient(list)) < 1e-5


def test_a_capture_that_fails_leaves_the_engine_usable(folder, monkeypatch):
    engine, examples = Engine(folder, learning_rate=0), tiny.documents([100, 90])
    engine.forward_backward(tiny.documents([400]))  # the first pass of all is rehearsed without a graph
    engine.step()
    with monkeypatch.context() as patch:
        patch.setattr(engine.model.layers[1], "taped_backward", lambda *_: torch.empty(1 << 45, device="cuda"))
        with pytest.raises(torch.OutOfMemoryError):
            engine.forward_backward(examples)
    assert_as_accurate_as_eager(oracle.engine_loss_and_gradients(engine, examples), folder, examples)


def test_a_kept_traceback_does_not_keep_the_graphs_from_use(folder):
    engine = Engine(folder)
    with pytest.raises(ZeroDivisionError) as kept:
        engine.forward_backward(tiny.documents([400]), Objective(lambda *_: 1 / 0, lambda _: 1))
    engine.forward_backward(tiny.documents([100]))
    assert (len(engine.model.graphs), kept.type) == (2, ZeroDivisionError)


def test_scoring_captures_in_the_mode_of_training(folder, monkeypatch):
    engine, modes = Engine(folder, full_determinism=True), set()
    forward = engine.model.final.taped_forward
    monkeypatch.setattr(
        engine.model.final,
        "taped_forward",
        lambda *given: modes.add(torch.are_deterministic_algorithms_enabled()) or forward(*given),
    )
    engine.forward_backward(tiny.documents([100]))
    engine.logprobs(tiny.documents([100]))
    engine.evaluate(tiny.documents([400]))
    assert modes == {True}
