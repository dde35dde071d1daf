"""What users have on disk, made tiny. `python -m tests.release.stored NAME` adds a set, for a new format version.

A set is never written again. Each run stops at step 3, and `expected.json` has an unbroken run's next three steps.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import tiny
from tests.support.runs import metrics_of

SETS = Path(__file__).with_name("stored")
BASE = "example/tiny"  # a name, so that the runs depend on no path; `publish_base` makes it known
COMPARED = ("loss", "grad_norm", "learning_rate", "epoch", "num_tokens")
CONFIG = f"""format_version = 1
model = "{BASE}"
dtype = "float32"
learning-rate = 1e-2
lr_scheduler_type = "constant"
weight_decay = 0.1
batch_size = 4
columns = {{ messages = "messages" }}
seed = 7
system = "the red boat"
eval_on_start = true
eval_steps = 1
load_best_model_at_end = true
greater_is_better = true  # so that the best step is not the last
"""
_COMMON = f"--model {BASE} --dtype float32 --learning-rate 1e-2 --lr-scheduler-type constant --batch-size 4"
RUNS = {  # the data, and the other options
    "sft": ("chats.jsonl", "--config run.toml --eval-fraction 0.2"),
    "dpo": ("pairs.jsonl", f"{_COMMON} --lora-r 2 --lora-dropout 0.1"),
    "grpo": (
        "chats.jsonl",
        f"{_COMMON} --reward regex:[a-h] --num-generations 2 --max-completion-length 4 --num-iterations 2 --beta 0.1",
    ),
}


def publish_base(base, cache):
    """Lays it out as a download in Hugging Face's cache."""
    repository, revision = cache / f"models--{BASE.replace('/', '--')}", "0" * 40
    shutil.copytree(base, repository / "snapshots" / revision)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(revision)


def write_set(folder, scratch):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    tiny.save_model(folder / "base", "llama", tie_word_embeddings=True, **sizes)
    publish_base(folder / "base", scratch / "hub")
    environment = os.environ | {"HF_HUB_CACHE": str(scratch / "hub"), "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}

    def run(line):
        command = [sys.executable, "-m", "packtrain", *shlex.split(line)]
        return subprocess.run(command, cwd=folder, env=environment, stdout=subprocess.PIPE, check=True).stdout

    chats, others = tiny.chats(20), tiny.chats(20, seed=1)
    tiny.write_jsonl(folder / "chats.jsonl", chats)
    sides = ((chat["messages"], other["messages"]) for chat, other in zip(chats, others, strict=True))
    tiny.write_jsonl(
        folder / "pairs.jsonl", [{"prompt": a[:1], "chosen": a[1:2], "rejected": b[1:2]} for a, b in sides]
    )
    (folder / "run.toml").write_text(CONFIG)
    expected = {}
    for method, (data, options) in RUNS.items():
        run(f"{method} --data {data} {options} --max-steps 3 --output-dir {method}")
        run(f"{method} --data {data} {options} --max-steps 6 --output-dir {scratch / method}")
        expected[method] = [
            {key: step[key] for key in COMPARED if key in step} for step in metrics_of(scratch / method)
        ]
    run(f"data --model {BASE} --data chats.jsonl --max-length 128 --export shards")
    (folder / "generated.jsonl").write_bytes(run(f"generate --model {BASE} --prompt dawn --max-new-tokens 6 --base64"))
    for model, data in ((BASE, "shards"), (BASE, "generated.jsonl"), *((each, "chats.jsonl") for each in RUNS)):
        lines = run(f"score --model {model} --data {data} --dtype float32").splitlines()
        expected[f"score --model {model} --data {data}"] = [json.loads(line)["logprob"] for line in lines]
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_set(Path(scratch, "set"), Path(scratch))
        shutil.copytree(Path(scratch, "set"), SETS / sys.argv[1])
