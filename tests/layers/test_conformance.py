"""What every sublayer must satisfy. A new one is tested here as soon as a family uses it."""

from functools import cache
from itertools import cycle

import pytest
import torch

from packtrain import Engine, Example, Sampler, UsageError
from packtrain.data.packing import Tree, collate
from packtrain.distributed.mesh import MeshShape
from packtrain.layers.router import Router
from packtrain.layers.sublayer import Sublayer
from packtrain.layers.tape import Tape
from packtrain.models.hf.spec import ModelSpec
from packtrain.models.splitting import check_splits
from packtrain.models.summary import ModelSummary
from packtrain.ops.fp8 import Operand
from packtrain.storage.tensor_files import TensorFiles
from tests.support import offloading, oracle, ranks, sublayers, tiny, workers
from tests.support.generation import prompts_of
from tests.support.routes import ON_GPU

NAMES = list(sublayers.cases())
LORA = {"lora_r": 4, "lora_dropout": 0.2}
# Forks after one token, one token into another branch, and at a sequence's last token
TOKENS = [5, 6, 7, 8, 9, 10, 11, 12, 13, 14]
FORKS = [TOKENS, [5, 20, 21, 22, 23], [5, 20, 30, 31], [*TOKENS[:9], 40], [*TOKENS[:4], 50, 51, 52], TOKENS[:3]]
EXAMPLES = [*tiny.documents([13, 2]), Example.of(*((each, range(len(each))) for each in FORKS)), tiny.tree(9, [4, 11])]
ROUNDING = 4 * torch.finfo(torch.bfloat16).eps


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda name: sublayers.save_model(tmp_path_factory.mktemp("model"), name))


@pytest.fixture(params=NAMES)
def engine_with(request, folder_of):
    """An engine whose adapter, if it has one, has left zero."""

    def build(**options):
        engine = Engine(folder_of(request.param), **{"dtype": "float32", "max_length": 128} | options)
        for seed, (name, parameter, _) in enumerate(engine.model.named_slices()):
            if "lora_B" in name:
                parameter.data.copy_(0.05 * torch.randn(parameter.shape, generator=torch.Generator().manual_seed(seed)))
        return engine

    with sublayers.as_llama(request.param), offloading.small_tiles():
        yield build


def test_every_sublayer_is_among_the_cases():
    def subclasses(kind):
        return {each for child in kind.__subclasses__() for each in (child, *subclasses(child))}

    ours = {each for each in subclasses(Sublayer) if each.__module__.startswith("packtrain.")}
    tested = {type(case.layers[0].branches[0].sublayer.build()) for case in sublayers.cases().values()}
    assert ours <= {base for kind in tested for base in kind.__mro__}


def under_autograd(model, batch):
    """The final hidden states, from the same forward passes but with nothing on a tape."""
    residual = model.embed(batch.tokens)
    context = model.context(batch, residual)
    if model.entry is not None:
        residual, _ = model.entry.taped_forward(residual, None, context, Tape(records=False))
    for block in model.blocks:
        ((name, _, before, after),) = block.spec.branches
        inputs = getattr(block, before)(residual) if before else residual
        outputs = getattr(block, name).taped_forward(Operand(inputs), context, Tape(records=False))
        residual = residual + (getattr(block, after)(outputs) if after else outputs)
    return model.final.norm(residual)


@pytest.mark.parametrize("recompute", ["nothing", "cheap", "blocks", "offload"])
def test_the_backward_pass_equals_autograds(engine_with, recompute):
    model = engine_with(recompute=recompute).model
    batch = collate([Tree(Example.joined(EXAMPLES), 0)]).to(model.device)
    named = {name: each for name, each in model.named_parameters() if each.requires_grad and "head" not in name}

    def results(hidden):
        loss = (
            (hidden * torch.linspace(-1, 2, hidden.numel(), device=hidden.device).sin().view_as(hidden)).square().sum()
        )
        grads = torch.autograd.grad(loss, list(named.values()), materialize_grads=True)
        return loss, dict(zip(named, grads, strict=True))

    oracle.assert_same_step(results(model.hidden_states(batch, None)), results(under_autograd(model, batch)))


@pytest.mark.parametrize(
    "options", [{}, LORA | {"recompute": "blocks"}, LORA | {"recompute": "offload"}], ids=["full", "lora", "offload"]
)
def test_packed_and_shared_equals_separate(engine_with, options):
    separate = [Example.of(sequence) for example in EXAMPLES for sequence in example.sequences]
    expected = oracle.engine_loss_and_gradients(engine_with(micro_batch_tokens=1, **options), separate)
    oracle.assert_same_step(oracle.engine_loss_and_gradients(engine_with(**options), EXAMPLES), expected)


@pytest.mark.parametrize("recompute", ["cheap", "offload"])
def test_no_gradient_is_left_from_the_last_step(engine_with, recompute):
    fresh, used = engine_with(), engine_with(recompute=recompute)
    used.prepare()
    used.gradients.flat.fill_(1)
    oracle.engine_loss_and_gradients(used, tiny.documents([7], seed=3))
    for each in used.gradients.slices:
        if not each.clears:  # the optimizer leaves these for the next backward pass to replace
            each.view(used.gradients.flat).fill_(1)
    oracle.assert_same_step(*(oracle.engine_loss_and_gradients(each, EXAMPLES) for each in (used, fresh)))


def test_it_is_saved_as_it_was_stored_and_only_trained_tensors_move(engine_with, tmp_path):
    engine = engine_with(learning_rate=1e-2)
    engine.forward_backward(EXAMPLES)
    engine.step()
    engine.save(tmp_path)
    before, after = (TensorFiles(each, "model") for each in (engine.pretrained.fetch_weights(), tmp_path))
    assert {key: each.shape for key, each in after.items()} == {key: each.shape for key, each in before.items()}
    unmoved = {key.split(".", 4)[-1] for key in before if torch.equal(before[key].float(), after[key])}
    assert unmoved == {
        key.split(".", 4)[-1] for key in before if "idle" in key or key.endswith(("shift", "correction_bias"))
    }


def check_decoding(engine, tolerance):
    """Completions fork from their prompts, wait for a place, and are preempted. A second turn continues some."""
    sampler, prompts = Sampler(engine, max_sequences=4, kv_cache_mib=0.25), prompts_of([1, 2, 16, 17, 33])
    sampler._queue._burst = 3
    with sampler.caching():
        found = sampler.generate(prompts, num_generations=3, max_new_tokens=20, ignore_eos=True, seed=0)
        prompts = [each for each in prompts for _ in range(3)]
        later = [prompts[-1] + found[-1].token_ids + [7, 8], *prompts_of([5, 45], seed=1)]  # the last one in chunks
        found += sampler.generate(later, max_new_tokens=20, ignore_eos=True, seed=0)
    sequences = zip(prompts + later, (each.token_ids for each in found), strict=True)
    examples = [Example.of((prompt + new, [0] * len(prompt) + [1] * len(new))) for prompt, new in sequences]
    assert oracle.error([each.logprobs for each in found], torch.stack(engine.logprobs(examples))) < tolerance


def test_decoding_equals_one_pass_over_the_whole_sequence(engine_with):
    check_decoding(engine_with(lora_r=4, micro_batch_tokens=40), 1e-5)


@pytest.mark.parametrize("recompute", ["nothing", "cheap", "blocks", "offload"])
def test_the_planned_bytes_are_those_that_a_real_pass_saves(engine_with, recompute):
    engine = engine_with(recompute=recompute, dtype="bfloat16", cuda_graphs=False)
    model, storages = engine.model, set()
    batch = collate([Tree(tiny.tree(40, [30, 26]), 0)]).to(model.device)
    residual = model.embed(batch.tokens)
    context = model.context(batch, residual)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda each: storages.add(each.untyped_storage()), lambda _: residual
    ):
        for stage in model.stages[:-1]:
            residual = stage(residual, context)
    storages |= {each.untyped_storage() for each in context.sides.values()}
    saved = sum(each.nbytes() for each in storages - {each.untyped_storage() for each in model.parameters()})
    summary = ModelSummary.of(ModelSpec(model.config), engine.options)
    planned = sum(each.saved for each in (summary.entry_bytes(2), *summary.block_bytes(recompute, 2, 1)))
    assert saved == pytest.approx(len(batch.tokens) * planned, rel=0.01)


MESHES = {
    "shards": MeshShape(shards=2),
    "tensor": MeshShape(tensor=2),
    "stages": MeshShape(stages=2),
    "replicas": MeshShape(replicas=2),
}
TRAINING = {"full": {"recompute": "blocks"}, "lora": LORA}
SPREAD = [
    (name, mesh, kind)
    for name in NAMES
    for mesh in MESHES
    for kind in TRAINING
    if not (mesh == "stages" and sublayers.uses_sides(name)) and (mesh != "replicas" or name in ("mlp silu", "routed"))
]


@pytest.fixture(scope="module")
def on_two_ranks(folder_of, tmp_path_factory):
    jobs = [(name, folder_of(name), MESHES[mesh], TRAINING[kind]) for name, mesh, kind in SPREAD]
    found = ranks.spawn(workers.train_sublayers, 2, tmp_path_factory.mktemp("ranks"), jobs, EXAMPLES, on_gpu=ON_GPU)
    return dict(zip(SPREAD, zip(*found, strict=True), strict=True))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "mesh", "kind"), SPREAD)
def test_two_ranks_equal_one(on_two_ranks, folder_of, name, mesh, kind):
    """On a GPU these are two NCCL ranks that share it, with the fused kernels in bf16."""
    metrics, logprobs = workers.train_sublayer(name, folder_of(name), None, TRAINING[kind], EXAMPLES)
    tolerance = ROUNDING if ON_GPU else 1e-4
    for their_metrics, their_logprobs in on_two_ranks[name, mesh, kind]:
        assert their_metrics == [pytest.approx(each, rel=tolerance) for each in metrics]
        assert oracle.error(their_logprobs, logprobs) < tolerance


@pytest.mark.parametrize("name", list(filter(sublayers.uses_sides, NAMES)))
def test_layers_that_share_a_result_are_refused_a_pipeline(name):
    with sublayers.as_llama(name), pytest.raises(UsageError, match="Leave out --pipeline-parallel"):
        check_splits(tiny.config("llama"), "it", 1, 2)


def padded_like(rows, other):
    return torch.cat([rows, rows[:1].expand(len(other) - len(rows), -1)])


@pytest.mark.gpu
def test_the_fused_kernels_equal_the_references_in_fp32(engine_with, monkeypatch):
    """Rounding flips a router's near-ties, so the pass in bf16 takes the experts that fp32 chose."""
    chosen, choose = [], Router._choose
    monkeypatch.setattr(Router, "_choose", lambda *given: chosen.append(choose(*given)) or chosen[-1])
    expected = oracle.engine_loss_and_gradients(engine_with(dtype="float32"), EXAMPLES)
    turns = cycle(chosen)  # the kernels' warm-up is a pass too
    monkeypatch.setattr(Router, "_choose", lambda _, scores: padded_like(next(turns), scores))
    fused = oracle.engine_loss_and_gradients(engine_with(dtype="bfloat16"), EXAMPLES)
    oracle.assert_same_step(fused, expected, 2 * ROUNDING)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"recompute": "blocks"}, LORA, LORA | {"fp8": True}], ids=str)
def test_graphs_equal_launches_bit_for_bit(engine_with, options):
    graphed, eager = (
        engine_with(dtype="bfloat16", full_determinism=True, learning_rate=1e-3, **options) for _ in range(2)
    )
    eager.model.graphs = None  # which keeps the padding, and so cuBLAS's choice of kernels
    for examples in [EXAMPLES, tiny.documents([300, 2, 77]), [tiny.tree(90, [40, 1, 70])], EXAMPLES]:
        for engine in (graphed, eager):
            engine.forward_backward(examples)
        assert torch.equal(graphed.gradients.flat, eager.gradients.flat)
        assert graphed.step() == eager.step()
    assert len(graphed.model.graphs) == 2


@pytest.mark.gpu
def test_decoding_in_a_graph_equals_one_pass(engine_with):
    check_decoding(engine_with(lora_r=4, micro_batch_tokens=40, dtype="bfloat16"), ROUNDING)
