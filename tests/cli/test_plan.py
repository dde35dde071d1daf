"""`packtrain plan` on a machine with no GPU, for folders that hold only a config."""

import json
import shlex
import time
from pathlib import Path

import pytest
import torch
import transformers

from packtrain.cli.arguments import read_arguments
from packtrain.config.parsing import parse
from packtrain.data.packing import pack
from packtrain.data.workload import blank_group
from packtrain.methods.dpo.options import DpoOptions
from packtrain.methods.rl.options import GrpoOptions
from packtrain.methods.sft.options import SftOptions
from packtrain.planner.gpus import GPUS
from tests.support import preferences, shrinking, tiny

LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
}
ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
CONFIGS = {
    "8b": LLAMA_8B | {"dtype": "bfloat16", "rope_parameters": ROPE | {"rope_theta": 5e5}},
    "old": LLAMA_8B | {"torch_dtype": "bfloat16", "rope_scaling": ROPE, "rope_theta": 5e5},
    "70b": LLAMA_8B | {"hidden_size": 8192, "intermediate_size": 28_672, "num_hidden_layers": 80},
    "gpt2": {"model_type": "gpt2"},
    "awq": LLAMA_8B | {"quantization_config": {"quant_method": "awq", "bits": 4}},
    "nf4": LLAMA_8B | {"quantization_config": NF4},
    "negative": LLAMA_8B | {"hidden_size": -4096},
    "hollow": LLAMA_8B | {"intermediate_size": 0},
    "empty": {},
}
LORA = "--model 8b --lora-r 16 --max-length 2048"


@pytest.fixture
def plan(run):
    """The report for a command line, in a folder that has `CONFIGS` and some data."""
    for name, config in CONFIGS.items():
        Path(name).mkdir()
        Path(name, "config.json").write_text(json.dumps(config))
    tiny.write_jsonl(Path("pairs.jsonl"), preferences.pairs(12))

    def call(line):
        status, printed, said = run(f"plan {line} --json")
        assert status == 0, said
        return json.loads(printed, parse_constant=pytest.fail)

    return call


def options_in(command):
    program, method, *words = shlex.split(command)
    schema = {"sft": SftOptions, "dpo": DpoOptions, "grpo": GrpoOptions}[method]
    assert program == "packtrain"
    return parse(schema, read_arguments(method, "", schema, words))


def test_old_and_new_configs_get_the_same_plan(plan):
    new, old = (plan(f"--model {name} --gpu h200 --max-length 2048") for name in ("8b", "old"))
    assert new | {"command": None} == old | {"command": None}
    assert new["parameters"] == new["trained_parameters"] == 8_030_261_248  # as published
    assert new["parts"]["weights"] == 2 * new["parameters"]
    assert new["peak_bytes"] == sum(new["parts"].values()) < new["needed_bytes"] <= new["available_bytes"]
    assert new["fits"] is True


@pytest.mark.parametrize(
    ("family", "is_rough"), [("qwen3", False), ("phi3", False), ("gpt2", True), ("mixtral", False), ("olmoe", True)]
)
def test_the_parameters_are_those_that_transformers_builds(plan, family, is_rough):
    (config := shrinking.small_config(family)).save_pretrained("folder")
    report = plan("--model folder --gpu l4")
    expected = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    assert (report["parameters"], report["trained_parameters"], report["is_rough"]) == (expected, expected, is_rough)


@pytest.mark.slow
def test_grpo_plans_for_its_cache_and_its_reference(plan):
    job = "--model 8b --method grpo --lora-r 16 --batch-size 256 --max-length 1024 --max-completion-length 768"
    roomy, tight = plan(f"{job} --gpu h200 --loss-type grpo"), plan(f"{job} --gpu h200 --gpu-memory-gib 24")
    keys_and_values = 32 * (256 + 8 * 768) * 32 * 2 * 8 * 128 * 2
    assert roomy["parts"]["sampling"] == pytest.approx(keys_and_values, rel=0.1)
    assert (roomy["fits"], tight["fits"], options_in(roomy["command"]).loss_type) == (True, True, "grpo")
    assert tight["parts"]["sampling"] < keys_and_values / 3
    assert tight["step_seconds"] > 1.5 * roomy["step_seconds"]
    assert "reference" not in plan(f"{job} --gpu h200 --beta 0.1")["parts"]
    parts = plan(f"{job} --gpu h200 --beta 0.1 --lora-modules-to-save lm_head")["parts"]
    assert parts["reference"] == parts["weights"]


def test_an_evaluations_longest_reply_must_fit(plan):
    job = "--model 8b --gpu l4 --lora-r 16 --load-in-4bit --max-length 131072 --recompute offload --eval-fraction 0.1"
    without, replying = plan(job), plan(f"{job} --eval-reward exact_match")
    keys_and_values = 131_072 * 32 * 2 * 8 * 128 * 2
    assert replying["parts"]["sampling"] == pytest.approx(keys_and_values, rel=0.1)
    assert (without["fits"], replying["fits"]) == (True, False)


def test_the_parts_of_a_planned_group_cost_what_real_ones_do():
    (micro_batches,) = pack([blank_group(100, 356, 8)], 1536, split=True)
    assert [tree.example.num_tokens for trees in micro_batches for tree in trees] == [100 + 4 * 256] * 2


def test_a_token_pays_only_for_the_experts_that_it_meets(plan):
    reports = []
    for chosen in (2, 8):
        transformers.MixtralConfig(num_hidden_layers=2, num_experts_per_tok=chosen).save_pretrained("moe")
        reports.append(plan("--model moe --gpu h200 --max-length 4096"))
    sparse, dense = reports
    assert sparse["parts"]["weights"] == dense["parts"]["weights"]
    assert 2 * sparse["step_seconds"] < dense["step_seconds"]


@pytest.mark.parametrize("adapter", ["", "--lora-r 4"])
def test_added_tokens_are_counted_as_training_counts_them(plan, run, adapter):
    Path("new.txt").write_text("".join(f"<new{number}>\n" for number in range(500)))
    job = f"--model MODEL --add-tokens new.txt {adapter}"
    exact, bound = plan(f"{job} --gpu l4 --data chats.jsonl"), plan(f"{job} --gpu l4")
    _, _, said = run(f"sft {job} --data chats.jsonl --output-dir out --max-steps 1")
    assert f"Training {exact['trained_parameters']:,} parameters" in said
    assert plan("--model MODEL --gpu l4")["parameters"] < exact["parameters"] <= bound["parameters"]


@pytest.mark.parametrize(("method", "data"), [("sft", "chats.jsonl"), ("dpo", "pairs.jsonl")])
def test_the_printed_command_trains_for_the_planned_steps(plan, run, method, data):
    report = plan(f"--model MODEL --method {method} --data {data} --batch-size 6 --num-train-epochs 1 --gpu t4")
    assert 2 < report["largest_example_tokens"] < 100 < report["max_length"]
    assert run(report["command"].removeprefix("packtrain "))[0] == 0
    record = json.loads(Path("OUTPUT/run.json").read_text())
    assert (record["method"], record["total_steps"]) == (method, report["steps"])
    assert report["settings"].items() <= record["settings"].items()


def test_the_command_gives_back_awkward_values(plan, run):
    names = ["-first.jsonl", "it's $(here) & there.jsonl"]
    for name in names:
        tiny.write_jsonl(Path(name), [{"my talk": row["messages"]} for row in tiny.chats(4)])
    lines = [f"data = {json.dumps(names)}", "cuda-graphs = false", "columns = {messages = 'my talk'}"]
    Path("job.toml").write_text("\n".join(lines))
    line = "--model MODEL --config job.toml --output-dir 'a; b' --gradient-checkpointing --gpu a100 --price-per-hour 1"
    command = plan(line)["command"]
    found = options_in(command)
    assert (found.data, found.columns, found.output_dir) == (names, ["messages=my talk"], "a; b")
    assert (found.cuda_graphs, found.recomputed) == (False, "blocks")
    assert run(f"plan {line}")[1].splitlines()[-1] == command


def test_a_card_may_be_named_in_several_ways(plan):
    for typed, name in {"H100": "h100", "4090": "rtx-4090", "'NVIDIA A100-SXM4-40GB'": "a100-40gb"}.items():
        assert plan(f"--model MODEL --gpu {typed}")["gpu"] == name
    assert [plan(f"--model MODEL --gpu {name}")["gpu"] for name in GPUS] == list(GPUS)


def test_a_size_alone_gives_memory_but_no_time(plan, run):
    alone, listed = plan(f"{LORA} --gpu-memory-gib 24"), plan(f"{LORA} --gpu-memory-gib 24 --gpu h100")
    assert 23 << 30 < alone["available_bytes"] == listed["available_bytes"] < 24 << 30
    assert ("step_seconds" in alone, "step_seconds" in listed) == (False, True)
    assert "--gpu to see the time" in run(f"plan {LORA} --gpu-memory-gib 24")[1]


def test_the_peak_is_for_each_gpu_and_the_cost_for_all(plan):
    job = "--model 8b --max-length 1024 --batch-size 64 --gpu h200 --max-steps 1000 --price-per-hour 3"
    one, copies, shards = (plan(f"{job} {more}") for more in ("", "--nproc 8 --sharding replicated", "--nproc 8"))
    assert one["parts"]["optimizer"] == copies["parts"]["optimizer"] == 8 * shards["parts"]["optimizer"]
    assert shards["seconds"] == pytest.approx(1000 * shards["step_seconds"])
    assert shards["dollars"] == pytest.approx(8 * 3 * shards["seconds"] / 3600)
    assert shards["dollars_per_million_tokens"] == pytest.approx(shards["dollars"] / (1000 * 64 * 1024 / 1e6))


@pytest.mark.parametrize(
    ("job", "sharding"),
    [
        (f"{LORA} --gpu h100", "replicated"),
        ("--model 8b --gpu h100 --max-length 2048 --batch-size 256", "zero2"),
        ("--model 8b --gpu h100 --max-length 2048 --method grpo", "zero2"),
        ("--model 8b --gpu l4 --max-length 2048", "full"),
        ("--model 70b --gpu h100 --max-length 2048 --lora-r 8", "full"),
        ("--model 70b --gpu h100 --max-length 2048 --lora-r 8 --load-in-4bit", "replicated"),
    ],
)
def test_the_default_layout_is_the_fastest_that_fits(plan, run, job, sharding):
    report = plan(job := f"{job} --nproc 8")
    assert (report["fits"], report["sharding"]) == (True, sharding)
    assert f"--sharding {sharding}" in report["command"]
    other = plan(f"{job} --sharding {'zero2' if sharding == 'replicated' else 'replicated'}")
    assert not other["fits"] or report["step_seconds"] < 1.05 * other["step_seconds"]


@pytest.mark.parametrize(
    "more",
    [
        "--eval-fraction 0.1 --eval-reward exact --eval-max-new-tokens 8",
        "--share-weights weights.sock",
        "--method dpo --ref-model nf4",
        "--method distill --teacher-model 8b --lmbda 0.5",
    ],
)
def test_neither_the_default_layout_nor_a_remedy_is_one_that_the_job_refuses(plan, more):
    report = plan(f"--model 8b --gpu l4 --max-length 2048 --nproc 8 {more}")
    assert (report["fits"], report["sharding"] == "full") == (False, False)
    refused = ["--sharding full", *["--sharding", "--load-in-4bit"] * ("--share-weights" in more)]
    assert not [each for each in report["remedies"] if any(flag in each["flags"] for flag in refused)]


def test_a_pair_needs_more_than_a_row(plan):
    sft, dpo = (plan(f"{LORA} --gpu h100 --method {method}") for method in ("sft", "dpo"))
    assert (sft["largest_example_tokens"], dpo["largest_example_tokens"]) == (2048, 4096)
    assert isinstance(options_in(dpo["command"]), DpoOptions)


def test_memory_options_are_kept_if_they_fit_and_else_replaced_aloud(plan, run):
    job = f"{LORA} --micro-batch-tokens 8000 --recompute nothing"
    roomy, tight = plan(f"{job} --gpu h200"), plan(f"{job} --gpu l4")
    assert (roomy["settings"]["micro_batch_tokens"], roomy["given_needed_bytes"]) == (8000, None)
    assert tight["fits"]
    assert tight["needed_bytes"] <= tight["available_bytes"] < tight["given_needed_bytes"]
    assert options_in(tight["command"]).micro_batch_tokens == tight["settings"]["micro_batch_tokens"] != 8000
    assert "options that you gave would need" in run(f"plan {job} --gpu l4")[1]


@pytest.mark.parametrize(
    ("job", "names"),
    [
        ("--model 8b --gpu l40s --max-length 2048", ["LoRA", "more GPUs"]),
        ("--model 8b --gpu-memory-gib 12 --max-length 2048", ["4 bits", "more GPUs"]),
        ("--model 8b --gpu l40s --max-length 2048 --sharding replicated", ["LoRA", "more GPUs"]),
        ("--model 70b --gpu h100 --max-length 2048 --nproc 8 --sharding hybrid", ["LoRA", "more GPUs"]),
        ("--model 8b --gpu l4 --lora-r 8", ["4 bits", "shorter rows", "more GPUs"]),
        ("--model 8b --gpu l4 --lora-r 8 --method dpo", ["shorter rows"]),
        ("--model 8b --gpu l4 --lora-r 8 --method dpo --loss-type kto", ["4 bits", "shorter rows", "more GPUs"]),
        (
            "--model 8b --gpu h100 --gpu-memory-gib 20 --lora-r 8 --method grpo --max-length 32768",
            ["4 bits", "shorter rows"],
        ),
        ("--model 8b --gpu-memory-gib 8", ["4 bits and shorter rows", "shorter rows and more GPUs"]),
        ("--model 70b --gpu-memory-gib 10", ["LoRA and shorter rows and more GPUs"]),
    ],
)
def test_each_remedy_fits_and_a_milder_one_does_not(plan, run, job, names):
    report = plan(job)
    assert (report["fits"], report["command"]) == (False, None)
    assert [each["name"] for each in report["remedies"]] == names
    printed = run(f"plan {job}")[1]
    for remedy in report["remedies"]:
        assert f"{remedy['name']}: {remedy['flags']}" in printed
        assert plan(f"{job} {remedy['flags']}")["fits"]
        if factor := {"shorter rows": 2, "more GPUs": 0.5}.get(remedy["name"]):
            option, value, *rest = remedy["flags"].split()
            assert not plan(" ".join([job, option, str(int(int(value) * factor)), *rest]))["fits"]


def test_a_row_that_needs_offloading_is_planned_with_the_hosts_memory(plan, run):
    job = "--model 8b --lora-r 32 --load-in-4bit --max-length 80000 --batch-size 1 --gpu l4"
    report = plan(job)
    assert options_in(report["command"]).recompute == "offload"
    assert report["host_bytes"] == 20 << 30
    assert "20.00 GiB of the host's memory" in run(f"plan {job}")[1]


def test_a_hopeless_job_is_still_an_answer(plan, run):
    status, printed, _ = run("plan --model 8b --gpu-memory-gib 0.5")
    assert (status, printed.splitlines()[-1]) == (0, "Choose a smaller model or a larger GPU.")


def test_a_job_for_a_cluster_is_planned_in_seconds(plan, run):
    started = time.process_time()
    _, printed, _ = run("plan --model 8b --gpu h100 --nproc 256 --max-length 256 --batch-tokens 16000000")
    assert time.process_time() - started < 15
    assert "torchrun" in printed


@pytest.mark.parametrize(
    ("line", "cause", "remedy"),
    [
        ("--model 8b --gpu h1000", "is not listed", "Did you mean h100?"),
        ("--model 8b --gpu-memory-gib 0", "--gpu-memory-gib cannot be", "greater than 0"),
        ("--model 8b --gpu l4 --method ppo", "--method cannot be", "'sft', 'dpo', 'grpo'"),
        ("--model 8b --gpu l4 --beta 0.2", "--beta is for dpo", "--method dpo"),
        ("--model 8b --gpu l4 --lora-alpha 8", "LoRA, which is off", "Add --lora-r"),
        ("--model 8b --gpu l4 --load-in-4bit", "4 bits cannot be trained", "Add --lora-r"),
        ("--model 8b --gpu l4 --nproc 3 --tensor-parallel 2", "a multiple of 2", "--nproc"),
        ("--model 8b --gpu l4 --add-tokens missing.txt", "missing.txt", "Check the path given to --add-tokens"),
        ("--model 8b --gpu l4 --data chats.jsonl", "tokenizer", "save_pretrained"),
        ("--model 8b --gpu a100 --fp8", "a100 has no FP8", "Leave out --fp8"),
        ("--model 8b --gpu t4 --dtype bfloat16", "t4 has no bfloat16", "--dtype float32"),
        ("--model gpt2 --gpu l4 --fp8", "transformers' layers", "Leave it out"),
        ("--model gpt2 --gpu l4 --max-length 2000", "only 1024 positions", "--max-length 1024"),
        ("--model awq --gpu l4 --lora-r 8", "quantization_config", "unquantised model"),
        ("--model negative --gpu l4", "negative", "config.json"),
        ("--model hollow --gpu l4", "size 0", "config.json"),
        ("--model empty --gpu l4", "model type None", "transformers"),
        ("--model ./missing --gpu l4", "not a folder", "Give a model's folder"),
        ("--model MODEL --gpu l4 --data pairs.jsonl", "holds preference pairs", "use dpo"),
        ("--model MODEL --gpu l4 --data chats.jsonl --method dpo", "no pairs", "--columns"),
        pytest.param(
            "--model 8b", "has no GPU", "--gpu h100", marks=pytest.mark.skipif(torch.cuda.is_available(), reason="GPU")
        ),
    ],
)
def test_bad_input_gets_its_cause_and_a_remedy(plan, run, line, cause, remedy):
    status, printed, said = run(f"plan {line} --json")
    assert (status, printed) == (2, "")
    assert cause in said
    assert remedy in said
