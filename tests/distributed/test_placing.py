"""What is refused, how work is spread, and what a rank holds."""

import json
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from packtrain import UsageError
from packtrain.config.engine import EngineOptions
from packtrain.data.packing import collate, pack
from packtrain.distributed.mesh import MeshShape
from packtrain.distributed.parallelize import check_layout
from packtrain.layers.splits import Split
from packtrain.models.hf.pretrained import Pretrained
from packtrain.models.splitting import blocks_of
from packtrain.storage.tensor_files import TensorFiles
from tests.support import oracle, ranks, shrinking, tiny, workers
from tests.support.real import ROOT


@pytest.mark.parametrize(
    ("family", "options", "mesh", "message"),
    [
        ("llama", {}, MeshShape(tensor=3), "has 2 KV heads .* Give --tensor-parallel"),
        ("llama", {}, MeshShape(stages=3), "has 2 blocks. Give --pipeline-parallel"),
        ("llama", {"load_in_4bit": True}, MeshShape(shards=2), "Give --sharding replicated"),
        ("llama", {}, MeshShape(tensor=2, zero2=2), "zero2 takes no tensor or pipeline parallelism"),
        ("gpt2", {}, MeshShape(tensor=2), "runs on transformers' layers. Leave them out"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_without_the_weights(tmp_path, family, options, mesh, message):
    (shrinking if family == "gpt2" else tiny).save_model(tmp_path, family)
    (tmp_path / "model.safetensors").unlink()
    check_layout(Pretrained.open(str(tmp_path)), EngineOptions(**options), MeshShape(replicas=4))
    with pytest.raises(UsageError, match=message):
        check_layout(Pretrained.open(str(tmp_path)), EngineOptions(**options), mesh)


def test_a_long_document_counts_for_more_than_its_tokens():
    examples = tiny.documents([4000, *[100] * 80])

    def tokens(**options):
        plans = pack(examples, 10**6, split=True, ranks=2, **options)
        return [sum(tree.example.num_tokens for trees in plan for tree in trees) for plan in plans]

    assert tokens() == [6000, 6000]
    assert tokens(keys_worth_a_token=2000) == [4100, 7900]


@pytest.mark.parametrize("lengths", [[], [5], [5, 6, 7]])
def test_filler_makes_up_a_number_of_runs_and_scores_nothing(lengths):
    [batches] = pack(examples := tiny.documents(lengths), 100, split=True)
    batch = collate(batches[0] if batches else [], least_segments=3)
    assert len(batch.layout.segments) == 3
    assert batch.scored.sequence_sums(batch.scored.weights).shape == (len(lengths),)
    assert int((batch.scored.weights != 0).sum()) == sum(example.num_scored for example in examples)


@pytest.mark.parametrize(("head", "sizes"), [(0.02, [3, 3, 3]), (3, [4, 4, 1]), (250, [7, 1, 1])])
def test_stages_share_the_blocks_and_the_heads_stage_gets_fewer(head, sizes):
    stages = [blocks_of(9, head, rank, 3) for rank in range(3)]
    assert ([len(each) for each in stages], [block for each in stages for block in each]) == (sizes, list(range(9)))


@given(st.lists(st.integers(0, 30), min_size=2, max_size=6, unique=True), st.integers(0, 20), st.integers(0, 20))
def test_a_cuts_rectangles_lead_back_to_the_same_rows(bounds, first, count):
    bounds, whole = sorted(bounds), torch.arange(30)
    split = Split(0, tuple(map(slice, bounds[::2], bounds[1::2])), 30)
    found = [
        row for low, high, (top, _) in split.rectangles(first, first + count) for row in range(top, top + high - low)
    ]
    assert found == torch.cat(split.parts_of(whole))[first : first + count].tolist()


def test_a_full_disk_on_one_rank_fails_the_save_on_all_and_the_next_one_works(model_folder, tmp_path):
    assert ranks.spawn(workers.save_with_a_full_disk, 2, tmp_path, model_folder, tmp_path / "saved") == [[], []]
    saved, start = (oracle.load(folder).state_dict() for folder in (tmp_path / "saved", model_folder))
    assert all(torch.equal(saved[name], start[name]) for name in start)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "stored", "mesh"),
    [
        ("llama", torch.float32, MeshShape(shards=4)),
        ("llama", torch.float32, MeshShape(stages=2, tensor=2)),
        ("mixtral", torch.float32, MeshShape(shards=4)),
        ("cohere", torch.bfloat16, MeshShape(shards=4)),
    ],
)
def test_no_rank_holds_the_whole_model_while_loading_or_saving(tmp_path, family, stored, mesh):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8, "num_hidden_layers": 20}
    if family == "mixtral":
        sizes |= {"intermediate_size": 256, "num_local_experts": 7}
    tiny.save_model(tmp_path / "small", family)
    tiny.model(family, **sizes).to(stored).save_pretrained(tmp_path / "large")
    tiny.tokenizer().save_pretrained(tmp_path / "large")
    peaks = ranks.spawn(workers.private_peak, 4, tmp_path, tmp_path / "large", mesh, tmp_path)
    saved = TensorFiles(tmp_path / "saved", "model")
    assert max(peaks) < 0.6 * sum(saved.chunked(name).nbytes for name in saved)


@pytest.mark.slow
def test_a_step_of_70b_shapes_traces_on_64_ranks_with_the_planned_peak_and_sends_what_it_should(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")  # the interpreter would run the kernels on fake tensors
    jobs = [
        "70b",
        "70b-hybrid",
        "70b-tensor",
        "8b-zero2",
        "70b-lora",
        "8b",
        "8b-lora",
        "0.6b",
        "30b-a3b",
        "30b-a3b-lora",
    ]
    command = [sys.executable, ROOT / "benchmarks/simulate.py", "--blocks", "4", "--ranks", "-1", "--jobs", *jobs]
    traces = list(map(json.loads, subprocess.check_output(command, text=True).splitlines()))
    assert [each["planned_bytes"] for each in traces] == pytest.approx([each["peak_bytes"] for each in traces], rel=0.1)
    full, hybrid, tensor, zero2 = ({each["job"]: each for each in traces}[job] for job in jobs[:4])
    parameters = 4 * 855_654_400 + 2 * 128_256 * 8192 + 8192
    shares = [parameters / 64, parameters / 32]
    assert [each["parameters"] for each in (full, hybrid)] == pytest.approx(shares, rel=5e-3)  # but for padding
    slots = (2 + 4) * (855_654_400 + 128_256 * 8192)  # a block, and the head
    assert full["state_bytes"] == pytest.approx(10 * parameters / 64 + slots, rel=1e-3)
    assert full["sent_bytes"]["reduce_scatter"] == pytest.approx(4 * parameters * 63 / 64, rel=1e-4)
    assert tensor["state_bytes"] < tensor["peak_bytes"] < full["peak_bytes"] / 2

    parameters, slots = 4 * 218_112_000 + 2 * 128_256 * 4096 + 4096, 4 * (218_112_000 + 128_256 * 4096)
    assert zero2["state_bytes"] == pytest.approx(2 * parameters + 8 * parameters / 8 + slots, rel=1e-3)
    sent = [zero2["sent_bytes"][kind] for kind in ("reduce_scatter", "allgather")]
    assert sent == pytest.approx([4 * parameters * 7 / 8, 2 * parameters * 7 / 8], rel=1e-4)
