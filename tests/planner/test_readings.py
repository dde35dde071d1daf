import torch

from packtrain.planner import gpu_memory as readings

GPU = torch.device("cuda", 0)


def test_the_peak_includes_what_this_gpus_graph_pools_hold_unallocated(monkeypatch):
    segments = [(0, (0, 0), 100, 10), (0, (0, 1), 50, 20), (0, (2, 0), 7, 0), (1, (2, 0), 500, 0)]
    keys = "device", "segment_pool_id", "total_size", "allocated_size"
    monkeypatch.setattr(
        torch.cuda, "memory_snapshot", lambda: [dict(zip(keys, each, strict=True)) for each in segments]
    )
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: 1000)
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda: 2000)
    assert readings.peak_memory(GPU) == {"peak_allocated_bytes": 1037, "peak_reserved_bytes": 2000}


def test_a_process_may_have_what_is_free_and_what_it_holds_up_to_its_limit(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (300, 1000))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 100)
    for share, allowed in ((1.0, 400), (0.25, 250)):
        monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _, share=share: share)
        assert readings.usable_bytes(GPU) == allowed
