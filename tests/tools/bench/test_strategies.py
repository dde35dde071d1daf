import weakref

import torch

from packtrain.tools.bench import step
from packtrain.tools.bench.step import bench_strategy, compared
from packtrain.tools.bench.workloads import WORKLOADS


def test_running_out_of_memory_skips_one_strategy_and_frees_its_engine(monkeypatch):
    models = []

    def time_engine(engine, *_):
        assert not any(model() for model in models)
        engine.forward_backward(WORKLOADS["tiny"].batches(equal=True)[0])
        models.append(weakref.ref(engine.model))
        if engine.options.recompute == "nothing":
            raise torch.OutOfMemoryError
        return {"recompute": engine.options.recompute}

    monkeypatch.setattr(step, "time_engine", time_engine)
    names = "recompute-nothing", "4bit", "recompute-blocks"
    assert [bench_strategy(WORKLOADS["tiny"], name, equal=True) for name in names] == [
        {"skipped": "out of memory"},
        {"skipped": "needs a workload with LoRA"},
        {"recompute": "blocks"},
    ]


def test_speeds_are_relative_to_the_first_timed_and_priced():
    rows = compared({"a": {"skipped": "why"}, "b": {"tokens_per_second": 500}, "c": {"tokens_per_second": 1000}}, 3.6)
    assert rows["a"] == {"skipped": "why"}
    assert (rows["c"]["relative_throughput"], rows["c"]["dollars_per_million_tokens"]) == (2, 1)
