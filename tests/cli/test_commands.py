import contextlib
import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support import oracle, tiny
from tests.support.runs import contents_of, metrics_of, repeatable_metrics_of

PROGRAM = [sys.executable, "-m", "packtrain"]


SFT = "sft --model MODEL --data chats.jsonl --output-dir out"


def test_sft_with_a_config_file_whose_flags_win(run):
    Path("run.toml").write_text(
        "max-steps = 2\nlearning_rate = 0.5\nseed = 7\ngradient_checkpointing = true\n", "utf-8-sig"
    )
    status, output, progress = run(f"{SFT} --config run.toml --learning_rate=1e-3 --gradient-checkpointing false")
    assert (status, output) == (0, "out\n")
    assert "20 of 20 rows (messages)" in progress
    assert all(word in progress.splitlines()[-1] for word in ("step 2/2", "loss", "tokens/s", "left"))
    settings = json.loads(Path("out/run.json").read_text())["settings"]
    assert [settings[key] for key in ("max_steps", "learning_rate", "seed", "gradient_checkpointing")] == [
        2,
        1e-3,
        7,
        False,
    ]


def test_a_flag_also_replaces_its_rival_in_the_config_file(run):
    Path("run.toml").write_text("max_steps = 5\nbatch_size = 2")
    assert run(f"{SFT} --config run.toml --num-train-epochs 1 --batch-tokens 9999")[0] == 0
    assert len(metrics_of(Path("out"))) == 1


def test_a_base_model_takes_a_template_from_a_file_or_a_model(run, tmp_path):
    tiny.save_model(tmp_path / "base", "llama", template=None)
    Path("chat.jinja").write_text(tiny.CHATML)
    assert run("sft --model base --data chats.jsonl --output-dir out")[0] == 2
    for folder, template in (("a", "chat.jinja"), ("b", "MODEL")):
        assert (
            run(f"sft --model base --data chats.jsonl --output-dir {folder} --max-steps 1 --chat-template {template}")[
                0
            ]
            == 0
        )
        assert Path(folder, "chat_template.jinja").read_text() == tiny.CHATML


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "Start with one of these commands"),
        ("sfft", "Did you mean sft?"),
        ("sft --output-dir out", "--model is required"),
        ("sft --output-dir out --resume", "out holds no run to resume"),
        (SFT.replace(".jsonl", ".csv"), "The columns are 'title', 'id'. Say which to use, as in --columns text=title"),
        (SFT.replace("chats", "pairs"), "holds preference pairs, which sft does not take. To take the preferred side"),
        (SFT.replace("chats", "prompts"), "holds prompts without answers, which sft needs"),
        (f"{SFT} --data pairs.jsonl", "pairs.jsonl holds pairs, and chats.jsonl messages"),
        (f"{SFT} --data-weights 1,2", "has 2 weights for 1 source."),
        (f"{SFT} --data-weights 0", "--data-weights cannot be '0'"),
        (f"{SFT} --encoding hex", "--encoding cannot be 'hex'"),
        (f"{SFT} --cache-dir chats.jsonl", "The cache in chats.jsonl/tokens cannot be used"),
        ("data --model MODEL --data chats.jsonl --export MODEL", "is not an empty folder"),
        ("data --model MODEL --data prompts.jsonl --export out", "holds prompts without answers"),
        ("fetch nobody/nothing", "nobody/nothing is neither a folder here nor found"),
        (f"{SFT} --lerning-rate 1", "Unknown option --lerning-rate. Did you mean --learning-rate?"),
        (f"{SFT} --per_device_train_batch_size 4", "Use --batch-size"),
        (f"{SFT} --bf16 --vllm_mode x", "float32, or leave it out.\nUnknown option --vllm-mode. packtrain samples"),
        (f"{SFT} --seed 1 2", "Unexpected argument '2'"),
        (f"{SFT} --learning-rate fast", "--learning-rate cannot be 'fast'"),
        (f"{SFT} --learning-rate nan", "--learning-rate cannot be 'nan'"),
        (f"{SFT} --learning-rate", "expected one argument"),
        (f"{SFT} --dtype float16", "'auto', 'bfloat16' or 'float32'"),
        (f"{SFT} --batch-size 2 --batch-tokens 9", "not both"),
        (f"{SFT} --eval-steps 2", "add --eval-data or --eval-fraction"),
        (f"{SFT} --eval-fraction 0.99", "leaves none of 20 rows"),
        (f"{SFT} --data bad.jsonl", "bad.jsonl, line 2"),
        (f"{SFT} --config a.toml --config b.toml", "--config is given twice"),
        (f"{SFT} --eval-data bad.jsonl", "bad.jsonl, line 2"),
        (f"{SFT} --config typo.toml", "typo.toml: Unknown option --max-step. Did you mean --max-steps?"),
        (f"{SFT} --config bad.jsonl", "bad.jsonl is not valid TOML"),
        (f"{SFT} --config none.toml", "none.toml: No such file"),
        (f"{SFT} --max-length 3", "chats.jsonl has nothing to score: the prompt fills --max-length (20)"),
        (f"{SFT} --model ./nowhere", "./nowhere is not a folder"),
        (f"{SFT} --model nobody/nothing", "nobody/nothing is neither a folder here nor found"),
        (f"{SFT} --model 'not a name'", "not a name is not a folder"),
        (f"{SFT} --output-dir MODEL", "already holds config.json"),
        (f"{SFT} --output-dir chats.jsonl/out", "chats.jsonl is not a folder"),
        (f"{SFT} --output-dir gs://bucket/out", "looks like a URL"),
        (SFT.replace("chats", "missing"), "missing.jsonl: No such file"),
        (SFT.replace("chats", "empty"), "empty.jsonl is empty"),
        (SFT.replace("chats", "bad"), "bad.jsonl, line 2: not valid JSON"),
        (SFT.replace("chats", "\x1b[2J"), "\\x1b[2J.jsonl"),
        ("score --model MODEL --data bad.jsonl", "bad.jsonl, line 2"),
        ("bench --workload huge", "--workload cannot be 'huge'"),
        ("bench --strategies default,fastest", "cannot have 'fastest'; choose among default, no-graphs"),
        ("bench --strategies default --fp8", "--fp8 times that one setting"),
        ("bench --workload tiny --load-in-4bit", "needs a workload with LoRA"),
        ("profile --trace nowhere/trace.json", "in a folder that exists"),
        ("profile --nsys --trace trace.json", "leave out --trace"),
        ("profile --model .", "has no config.json"),
    ],
)
def test_a_mistake_gets_a_short_message_and_status_2_and_changes_nothing(run, tmp_path, model_folder, line, message):
    Path("empty.jsonl").touch()
    Path("chats.csv").write_text("title,id\na,1\n")
    tiny.write_jsonl(Path("pairs.jsonl"), [{"prompt": "a", "chosen": "b", "rejected": "c"}])
    tiny.write_jsonl(Path("prompts.jsonl"), [{"prompt": "a"}])
    Path("bad.jsonl").write_text('{"text": "a"}\n{"text": b}\n')
    Path("typo.toml").write_text("max_step = 3")
    before = contents_of(tmp_path) | contents_of(model_folder)
    status, output, errors = run(line)
    assert (status, output) == (2, "")
    assert message in errors
    assert len(errors) < 600
    assert contents_of(tmp_path) | contents_of(model_folder) == before
    assert not Path("out").exists()


def test_score_prints_a_line_for_each_row_in_order(run, model_folder):
    texts = ["the red boat", "", " ".join(tiny.WORDS)]
    tiny.write_jsonl(Path("texts.jsonl"), [{"text": text} for text in texts])
    status, output, _ = run("score --model MODEL --data texts.jsonl --dtype float32")
    first, second, third = map(json.loads, output.splitlines())
    assert (status, second) == (0, {"dropped": "empty text"})
    for result, text in ((first, texts[0]), (third, texts[2])):
        logprobs = oracle.token_logprobs(oracle.load(model_folder), [*tiny.tokenizer().encode(text), 0])
        assert result == {"logprob": pytest.approx(logprobs.sum().item(), rel=1e-5), "tokens": len(logprobs)}


def test_score_gives_a_line_for_each_row_of_a_table_and_both_sides_of_a_pair(run):
    Path("pairs.csv").write_text("question;chosen;rejected\nthe;red;boat sails\n;;\nthe;red;red\nthe;red;a;b\n")
    Path("sides.csv").write_text("question,answer,label\nthe,red,true\n,,\nthe,boat sails,false\n")
    pair, *others = map(json.loads, run("score --model MODEL --data pairs.csv --skip-bad-rows")[1].splitlines())
    chosen, rejected = map(json.loads, run("score --model MODEL --data sides.csv")[1].splitlines())
    assert pair == {"chosen": pytest.approx(chosen, rel=1e-5), "rejected": pytest.approx(rejected, rel=1e-5)}
    assert others == [{"dropped": "the sides are equal"}, {"dropped": "malformed"}]


def test_a_mixed_run_resumes_from_another_folder_as_if_unbroken(run, tmp_path, monkeypatch):
    Path("texts").mkdir()
    Path("texts/train.csv").write_text("Body\n" + "\n".join(f"{word} boat" for word in tiny.WORDS))
    line = f"{SFT} --data texts:train --data-weights 1 3 --columns text=body --lr-scheduler-type constant"
    assert run(f"{line} --eval-fraction 0.2 --eval-steps 1 --max-steps 7 --output-dir unbroken")[0] == 0
    assert run(f"{line} --eval-fraction 0.2 --eval-steps 1 --max-steps 4")[0] == 0
    monkeypatch.chdir("texts")
    assert "was started with --data-weights" in run("sft --output-dir ../out --resume --data-weights 1 1")[2]
    assert run("sft --output-dir ../out --resume --max-steps 7 --cache-dir another")[0] == 0
    assert repeatable_metrics_of(tmp_path / "out") == repeatable_metrics_of(tmp_path / "unbroken")


def test_bench_reports_each_strategy_and_the_loss(run):
    report = json.loads(run("bench --workload tiny --strategies default,recompute-blocks --price-per-hour 2 --json")[1])
    default, recomputed = report["steps"].values()
    assert default["tokens_per_second"] == pytest.approx(512_000 / default["milliseconds"])
    assert recomputed["relative_throughput"] == pytest.approx(default["milliseconds"] / recomputed["milliseconds"])
    assert default["dollars_per_million_tokens"] == pytest.approx(2e6 / 3600 / default["tokens_per_second"])
    assert list(report["loss"]) == ["within 1536 MiB", "within 400 MiB", "within 128 MiB"]
    assert "three bare matmuls\nwithin 1 MiB" in run("bench --workload tiny --only loss --head-scratch-mib 1")[1]


def test_bench_times_each_kernel_beside_its_reference(run):
    kernels = json.loads(run("bench --workload tiny --only kernels --json")[1])["kernels"]
    assert {"residual and norm", "attention, backward", "gate", "AdamW"} < kernels.keys()
    assert all(row["twin_microseconds"] > 0 for row in kernels.values())
    assert all(("speedup" in row) == torch.cuda.is_available() for row in kernels.values())


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "lfm2", "qwen3_5"])
def test_bench_takes_the_shape_of_a_multimodal_or_hybrid_model(run, tmp_path, family):
    tiny.config(family).save_pretrained(tmp_path / family)
    report = json.loads(run(f"bench --workload tiny --model {family} --strategies default --no-peers --json")[1])
    assert all(report[part] for part in ("steps", "kernels", "loss"))
    assert report["generation"]["packtrain, 64"]["tokens_per_second"] > 0


def test_bench_times_only_the_setting_that_flags_give(run):
    _, _, heading, row = run("bench --workload tiny --only step --gradient-checkpointing")[1].splitlines()
    assert (heading.split()[:2], row.split()[:3]) == (["strategy", "throughput"], ["as", "given", "1.00x"])


def test_profile_sorts_a_step_of_any_models_shape_by_kind_and_writes_its_trace(run):
    report = json.loads(run("profile --workload tiny --model MODEL --steps 2 --top 3 --trace trace.json --json")[1])
    assert len(report["top"]) == 3
    assert all(report["kinds"][kind] > 0 for kind in ("products", "attention", "other kernels"))
    assert [event["name"] for event in json.loads(Path("trace.json").read_text())["traceEvents"]].count("step") >= 2
    table = run("profile --workload tiny --steps 1 --top 1000")[1]
    assert "attention" in table
    assert table.count(" matmuls ") > 1  # among the kinds, and beside the operators
    assert "products" not in table
    Path("config.json").write_text('{"model_type": "gpt2"}')
    assert "model_type 'gpt2', which packtrain's own decoder lacks" in run("profile --model .")[2]


@pytest.mark.parametrize(
    "arguments", [["--help"], *([name, "--help"] for name in ("sft", "data", "score", "fetch", "bench", "profile"))]
)
def test_help_does_not_import_torch(arguments):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", *PROGRAM[1:], *arguments], capture_output=True, text=True
    )
    assert (result.returncode, result.stdout[:16]) == (0, "usage: packtrain")
    assert "pydantic" in result.stderr
    assert "torch" not in result.stderr


def test_training_a_native_model_leaves_the_slow_imports_out(chats_file, tmp_path):
    model = tiny.save_model(tmp_path / "model", "qwen3")  # Llama's config class imports them itself
    arguments = ["sft", "--model", model, "--data", chats_file, "--output-dir", tmp_path / "run"]
    command = [sys.executable, "-X", "importtime", *PROGRAM[1:], *arguments, "--max-steps", "1"]
    result = subprocess.run(command, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0, result.stderr[-2000:]
    assert "torch.nn" in imported
    assert not imported & {"torch.distributed.pipelining", "datasets.features", "packtrain.models.fallback.model"}


@pytest.mark.usefixtures("forked")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP])
def test_a_run_saves_when_nobody_reads_its_progress_any_more(run, model_folder, tmp_path, number):
    """As under `| tee log`, whose reader gets the same Ctrl-C."""
    line = f"{SFT} --max-steps 9999 --eval-fraction 0.1 --eval-steps 1".replace("MODEL", str(model_folder))
    with subprocess.Popen([*PROGRAM, *line.split()], stderr=subprocess.PIPE) as process:
        next(each for each in process.stderr if each.startswith(b"step 2/"))
        process.stderr.close()
        process.send_signal(number)
    assert process.returncode == 128 + number
    assert (tmp_path / f"out/checkpoint-{len(metrics_of(tmp_path / 'out'))}").is_dir()


def test_ctrl_c_in_a_terminal_saves_and_the_printed_command_resumes(run, model_folder, tmp_path):
    line = f"{SFT} --max-steps 9999 --lr-scheduler-type constant --full-determinism".replace("MODEL", str(model_folder))
    terminal, device = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120", "OMP_NUM_THREADS": str(torch.get_num_threads())}
    shown = b""
    with subprocess.Popen([*PROGRAM, *line.split()], stderr=device, env=environment) as process:
        os.close(device)
        while b"tokens/s" not in shown:  # reading fails if the process has ended
            shown += os.read(terminal, 4096)
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(OSError):
            while more := os.read(terminal, 4096):
                shown += more
    os.close(terminal)
    assert process.returncode == 130
    assert "━" in shown.decode()
    steps = len(metrics_of(tmp_path / "out"))
    assert 0 < steps < 9999

    printed = shown.decode().partition("Continue with: packtrain ")[2]
    assert run(f"{printed} --max-steps {steps + 10}")[0] == 0
    assert run(f"{line} --max-steps {steps + 10} --output-dir unbroken")[0] == 0
    assert repeatable_metrics_of(tmp_path / "out") == repeatable_metrics_of(tmp_path / "unbroken")
