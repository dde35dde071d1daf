"""What is particular to sharding by buckets. `test_layouts.py` compares whole runs of every kind of model."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from packtrain.distributed.buckets import Flat
from packtrain.distributed.mesh import MeshDim, MeshShape
from packtrain.distributed.pieces import rectangles
from packtrain.storage.tensor_files import Piece
from tests.support import buckets, classifiers, encoders, mixtures, ranks, tiny

ZERO2, FULL = MeshShape(zero2=2), MeshShape(shards=2)
SCENES = [
    buckets.clipped_and_skipped,
    buckets.loss_that_leads_nowhere,
    buckets.classifiers,
    buckets.offloaded,
    buckets.graphs_on_one_rank,
    buckets.out_of_memory_anywhere,
]
CASES = [
    *((scene, mesh) for scene in SCENES for mesh in (ZERO2, FULL)),
    (buckets.four_bits, ZERO2),
    (buckets.out_of_memory_anywhere, MeshShape(replicas=2)),
]
ROUNDED = [(buckets.rounded_stochastically, mesh) for mesh in (ZERO2, FULL)]


@given(st.lists(st.lists(st.integers(1, 23), min_size=1, max_size=3), min_size=1, max_size=4), st.integers(1, 7))
def test_the_ranks_rectangles_make_up_each_tensor_once(shapes, size):
    tensors = [torch.rand(shape) + 1 for shape in shapes]
    joined = [torch.zeros_like(each) for each in tensors]
    for rank in range(size):
        parameters = [nn.Parameter(each.clone()) for each in tensors]
        flat = Flat(parameters, MeshDim(rank, size), is_trained=True)
        flat.keep_shard()
        for parameter, whole in zip(parameters, joined, strict=True):
            for offset, piece in rectangles(Piece.whole("it", parameter), flat.share(parameter)):
                piece.within(whole).add_(piece.values)
                assert whole.flatten()[offset] == piece.values.flatten()[0]
    assert all(map(torch.equal, joined, tensors))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("buckets")
    tiny.save_model(folder / "tied", "qwen3", num_hidden_layers=3, tie_word_embeddings=True)
    tiny.save_model(folder / "untied", "llama", num_hidden_layers=4)
    tiny.save_model(folder / "wide", "llama", hidden_size=64, intermediate_size=128, num_attention_heads=4)
    mixtures.save_model(folder / "mixture", "mixtral")
    classifiers.save_classifier(folder / "classifier", labels=3)
    encoders.save_classifier(folder / "encoder", "bert")
    return folder


@pytest.fixture(scope="module")
def on_two_ranks(folder):
    found = ranks.spawn(buckets.play, 2, folder, folder, CASES + ROUNDED)
    return dict(zip(CASES + ROUNDED, zip(*found, strict=True), strict=True))


def name_of(value):
    return value.__name__ if callable(value) else "-".join(key for key, size in value._asdict().items() if size > 1)


@pytest.mark.slow
@pytest.mark.parametrize(("scene", "mesh"), CASES, ids=name_of)
def test_two_ranks_give_one_ranks_metrics(folder, on_two_ranks, scene, mesh):
    expected = [pytest.approx(each, rel=1e-4) for each in scene(folder, None)]
    for found in on_two_ranks[scene, mesh]:
        assert found == expected


@pytest.mark.slow
@pytest.mark.parametrize(("scene", "mesh"), ROUNDED, ids=name_of)
def test_each_rank_rounds_its_share_of_the_weights_and_moments_as_one_rank_does(folder, on_two_ranks, scene, mesh):
    expected = {name: values for name, _, _, values in scene(folder, None)}
    shares = [[Piece(*each) for each in pieces] for pieces in on_two_ranks[scene, mesh]]
    assert all(torch.equal(each.values, each.within(expected[each.name])) for pieces in shares for each in pieces)
    sizes = [sum(each.values.numel() for each in pieces) for pieces in shares]
    assert sum(sizes) == sum(each.numel() for each in expected.values())
    assert max(sizes) < 0.6 * sum(sizes)
