"""Ranks with different numbers of images, or none, take one rank's steps in every layout."""

import pytest
import torch

import packtrain
from packtrain.distributed.mesh import MeshShape
from packtrain.errors import UsageError
from tests.support import oracle, ranks, seeing, tiny, vision
from tests.support.published import tensors_in

pytestmark = pytest.mark.slow

FULL, LORA = {"vision_tower": "full"}, {"vision_tower": "lora", "lora_r": 4}
REPLICAS, ZERO2, SHARDS = MeshShape(replicas=2), MeshShape(zero2=2), MeshShape(shards=2)
TENSOR, STAGES = MeshShape(tensor=2), MeshShape(stages=2)
JOBS = [
    ("qwen3_vl", {}, [SHARDS, TENSOR, STAGES]),
    ("qwen3_vl", FULL, [REPLICAS, ZERO2, SHARDS, TENSOR, STAGES]),
    ("qwen3_vl", LORA, [ZERO2, SHARDS, STAGES]),
    ("qwen3_5", {"lora_r": 4}, [SHARDS]),
    ("gemma3", FULL, [STAGES]),
    ("gemma4", FULL, [SHARDS]),
    ("smolvlm", {}, [SHARDS]),
    ("smolvlm", FULL, [ZERO2, SHARDS]),
    ("smolvlm", LORA, [SHARDS]),
]


def test_every_layout_gives_one_ranks_steps_and_result(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    bases = {name: vision.save_model(tmp_path / name, name) for name, _, _ in JOBS}
    jobs = [
        (mesh, name, bases[name], options, tmp_path / f"{number} {mesh}")
        for number, (name, options, meshes) in enumerate(JOBS)
        for mesh in meshes
    ]
    of_ranks = zip(*ranks.spawn(vision.train_in_layouts, 2, tmp_path, jobs), strict=True)
    for number, (name, options, meshes) in enumerate(JOBS):
        metrics, logprobs = vision.train_and_save(name, bases[name], options, tmp_path / f"{number} alone")
        alone = tensors_in(tmp_path / f"{number} alone")
        for mesh in meshes:
            case = name, options, mesh
            for theirs, their_logprobs in next(of_ranks):
                assert theirs == [pytest.approx(each, rel=1e-4) for each in metrics], case
                assert oracle.error(their_logprobs, logprobs) < 1e-4, case
            torch.testing.assert_close(tensors_in(tmp_path / f"{number} {mesh}"), alone, atol=2e-5, rtol=1e-4)


@pytest.mark.usefixtures("forked")
def test_a_model_that_runs_images_alone_is_not_sharded_also_if_one_rank_has_none(tmp_path):
    model, row = seeing.save_model(tmp_path / "model", "gemma3_fallback"), {"question": "Which?", "answer": "This."}
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", [row, row | {"image": seeing.data_url(seeing.picture())}])
    with pytest.raises(UsageError, match="cannot be sharded when it reads images"):
        packtrain.sft(model, data, tmp_path / "run", nproc=2, sharding="full", batch_size=2, max_steps=1)
