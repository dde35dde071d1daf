"""Sharding in this process alone: over NCCL with the fused kernels if there is a GPU, and otherwise over gloo."""

import json
import shutil

import pytest
import torch
from torch import distributed
from transformers import AutoModelForCausalLM

from packtrain import Engine, UsageError
from packtrain.distributed.mesh import MeshShape, Ranks
from packtrain.engine.device import default_device
from packtrain.ops import backend
from packtrain.storage.tensor_files import TensorFiles
from tests.support import oracle, shrinking, tiny
from tests.support.routes import ON_GPU


@pytest.fixture
def ranks(monkeypatch):
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    if not ON_GPU:
        monkeypatch.setattr(backend, "has_fp8", lambda device: True)
    distributed.init_process_group("nccl" if ON_GPU else "gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield Ranks(MeshShape(), default_device(), alone="shards")
    distributed.destroy_process_group()


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3", {}),
        ("qwen3", {"fp8": True, "recompute": "blocks"}),
        ("qwen3", {"fp8": True, "lora_r": 8}),
        ("exaone4", {}),
    ],
)
def test_a_sharded_step_equals_a_plain_one(tmp_path, ranks, family, options):
    folder = tiny.save_model(tmp_path, family, hidden_size=192, intermediate_size=528, head_dim=32)
    examples, options = [*tiny.documents([90, 30]), tiny.tree(20, [4, 11])], options | {"cuda_graphs": False}
    sharded, plain = (
        oracle.engine_loss_and_gradients(Engine(folder, ranks=each, **options), examples) for each in (ranks, None)
    )
    oracle.assert_same_step(sharded, plain, 4 * torch.finfo(torch.bfloat16).eps if ON_GPU else 1e-6)


def test_a_transformers_model_that_hides_its_blocks_is_sent_to_replicas(tmp_path, ranks):
    with pytest.raises(UsageError, match=r"cannot be sharded, since .* Give --sharding replicated"):
        Engine(shrinking.save_model(tmp_path, "ctrl"), ranks=ranks).prepare()


def test_a_block_that_shares_a_weight_with_the_head_is_sharded_with_it(tmp_path, ranks):
    folder, examples = shrinking.save_model(tmp_path, "bert"), tiny.documents([20, 11])
    engines = (Engine(folder, ranks=each, dtype="float32") for each in (ranks, None))
    oracle.assert_same_step(*(oracle.engine_loss_and_gradients(engine, examples) for engine in engines))


def test_a_sharded_model_is_saved_with_its_own_code_though_its_folder_is_gone(tmp_path, ranks, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    base = tiny.save_model(tmp_path / "base", "llama")
    (base / "mine.py").write_text("import transformers\nclass Mine(transformers.LlamaForCausalLM): ...\n")
    config = json.loads((base / "config.json").read_text()) | {"auto_map": {"AutoModelForCausalLM": "mine.Mine"}}
    (base / "config.json").write_text(json.dumps(config))
    engine = Engine(base, ranks=ranks, trust_remote_code=True)
    engine.prepare()
    shutil.rmtree(base)
    engine.save(tmp_path / "saved")
    assert type(AutoModelForCausalLM.from_pretrained(tmp_path / "saved", trust_remote_code=True)).__name__ == "Mine"


def test_a_sharded_model_is_saved_under_its_published_names(tmp_path, ranks):
    base = shrinking.save_model(tmp_path / "base", "gpt_neox")
    Engine(base, ranks=ranks).save(tmp_path / "saved")
    assert "embed_out.weight" in TensorFiles(base, "model").keys() == TensorFiles(tmp_path / "saved", "model").keys()
