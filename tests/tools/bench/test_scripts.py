"""The scripts behind the GPU figures reach into the engine, so each runs here on a tiny model."""

import json

import pytest

from tests.support import tiny
from tests.support.scripts import output_of

pytestmark = pytest.mark.slow


@pytest.fixture
def folder(tmp_path):
    tiny.tokenizer().save_pretrained(tmp_path / "tokenizer")
    tiny.write_jsonl(tmp_path / "chats.jsonl", tiny.chats(200))
    return tmp_path


def reports(line):
    return [json.loads(each) for each in output_of(line).splitlines()]


def test_the_comparison_times_each_of_packtrains_methods(folder):
    texts = [" ".join(tiny.WORDS[:count]) for count in range(2, 10)]
    answers = {side: {"from": "gpt", "value": side} for side in ("chosen", "rejected")}
    pairs = [{"conversations": [{"from": "human", "value": text}], **answers} for text in texts]
    (folder / "pairs.json").write_text(json.dumps(pairs))
    tiny.write_jsonl(folder / "questions.jsonl", [{"question": text} for text in texts])
    files = "--tokenizer tokenizer --dpo-data pairs.json --grpo-data questions.jsonl --output results.json"
    output_of(f"compare.py lora8b dpo reward distill grpo images bert loss --tiny --no-fp8 --peers {files}", folder)
    report = json.loads((folder / "results.json").read_text())
    assert list(report) == ["lora8b", "dpo", "reward", "distill", "grpo", "images", "bert", "loss"]
    assert [report[each]["real pairs"]["packtrain"]["pairs"] for each in ("dpo", "reward")] == [len(pairs)] * 2
    assert report["distill"]["real answers"]["packtrain"]["pairs"] == len(pairs)
    assert report["grpo"]["questions"]["packtrain"]["generated_tokens"] == 16
    assert [group["packtrain"]["pairs"] for group in report["images"].values()] == [8, 8]
    assert all(0 < row["hidden_error"] < 1e-2 for group in report["loss"].values() for row in group.values())


def test_the_start_is_timed_twice(folder):
    output_of("start.py --workload hybrid --tiny --data chats.jsonl --tokenizer tokenizer --output start.json", folder)
    report = json.loads((folder / "start.json").read_text())
    assert all("step has ended" in report[state]["lines"][-1][1] for state in ("cold", "warm"))


def test_the_curves_start_together(folder):
    options = "--tiny --data chats.jsonl --tokenizer tokenizer --steps 21 --batch-tokens 256"
    output_of(f"curves.py train {options} --output curves.json", folder)
    losses = json.loads((folder / "curves.json").read_text())["losses"]
    assert losses["bf16"][0] == pytest.approx(losses["fp32"][0], rel=1e-2)


def test_a_sharded_step_is_timed_with_the_plain_ones_settings():
    found = reports("sharded.py --workload tiny")
    assert [each["layout"] for each in found] == ["zero2", "full"]
    assert all(each["sharded"]["micro_batch_tokens"] == each["plain"]["micro_batch_tokens"] for each in found)


def test_plans_are_checked_for_both_methods(folder):
    output_of("planning.py --sets tiny --steps 1 --output plans.json", folder)
    assert {each["method"] for each in json.loads((folder / "plans.json").read_text())} == {"sft", "dpo"}


def test_a_mixtures_traced_peak_is_the_planned_one(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")  # the interpreter would run the kernels on fake tensors
    traces = reports("trace_plans.py moe-full --blocks 2")
    assert [each["planned_bytes"] for each in traces] == pytest.approx(
        [each["peak_bytes"] for each in traces], rel=0.05
    )


def test_a_long_rows_traced_peak_is_the_planned_one(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    traced, *_ = reports("trace_plans.py long --blocks 2 --cudnn")
    assert traced["planned_bytes"] == pytest.approx(traced["peak_bytes"], rel=0.05)
    assert traced["host_bytes"] == 2 * 32_768 * 4096 * 2


def test_a_long_row_is_timed_at_both_levels():
    *lines, last = reports("long_rows.py tiny")
    blocks, offloaded = (
        [each["loss"] for each in lines if "loss" in each and each["recompute"] == level]
        for level in ("blocks", "offload")
    )
    assert offloaded == pytest.approx(blocks, rel=1e-4)
    assert last["offload_over_blocks"] > 0


def test_the_sampler_has_no_gap_in_fp32(tmp_path):
    tiny.config("qwen3").save_pretrained(tmp_path)
    options = "--random --dtype float32 --max-new-tokens 8 --temperature 0.1"
    (report,) = reports(f"sampler_gap.py --model {tmp_path}/config.json {options}")
    assert report["tokens"] == 4 * 8 * 8
    assert report["max_gap"] < 1e-4
    assert report["sequence"]["effective_share"] == pytest.approx(1)


def test_episodes_are_sampled_with_and_without_sleeps_and_trained_on():
    sampling, training = reports("episodes.py --tiny")
    assert sampling["seconds_with_sleeps"] > sampling["slowest_episodes_sleep"] > 0
    assert training["tokens_per_second"] * training["milliseconds"] / 1000 == pytest.approx(2 * (40 + 2 * 32))


def test_a_shortage_is_compared_with_an_undisturbed_run():
    _, short = reports("shortage.py --workload tiny --cases 6")
    assert short["largest_gap"] < 1e-3
