"""Pairs a second beside TRL, over one epoch and one whole reference pass. See docs/performance.md."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MAX_LENGTH, BATCH_SIZE = 2200, 8
ROLES = {"human": "user", "gpt": "assistant", "system": "system"}
PEERS = {"trl+liger": {"use_liger_kernel": True}, "trl": {}}


def file_pairs(path, tokenizer):
    """Those of a ShareGPT file that have at most 2,048 tokens."""

    def turns(*some):
        return [{"role": ROLES[turn["from"]], "content": turn["value"]} for turn in some]

    for row in json.loads(path.read_text()):
        prompt, sides = turns(*row["conversations"]), {side: turns(row[side]) for side in ("chosen", "rejected")}
        if all(len(tokenizer.apply_chat_template(prompt + side)["input_ids"]) <= 2048 for side in sides.values()):
            yield {"prompt": prompt, **sides}


def long_prompt_pairs(tokenizer):
    """Prompts of 2,000 tokens and answers of 100."""
    words = sorted(f" {token[1:]}" for token in tokenizer.get_vocab() if token[0] == "Ġ" and token[1:].isascii())
    words, chance = [word for word in words if word[1:].isalpha()], random.Random(0)
    lengths = {"prompt": 2000, "chosen": 99, "rejected": 99}
    for _ in range(128):
        yield {name: "".join(chance.choices(words, k=length)) for name, length in lengths.items()}


def write_inputs(options, folder):
    import torch
    import transformers

    from packtrain.bench.workloads import WORKLOADS

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.tokenizer)
    shape = WORKLOADS["notebook"].shape | {"vocab_size": 151_936}
    if options.tiny:
        shape |= {"vocab_size": len(tokenizer), "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model(**shape)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    rows = list(file_pairs(options.data, tokenizer) if options.data else long_prompt_pairs(tokenizer))
    rows = sorted(rows, key=lambda row: len(str(row)))[:BATCH_SIZE] if options.tiny else rows
    rows = rows[: len(rows) // BATCH_SIZE * BATCH_SIZE]
    (folder / "pairs.json").write_text(json.dumps(rows))
    return len(rows)


def time_packtrain(folder, rows):
    """The second of two runs, each with an empty cache. Loading, tokenising and saving are not timed, as for TRL."""
    from packtrain.recipes import dpo as recipe

    reference_for, passes = recipe.reference_for, []

    def timed(training, place):
        _ = training.engine.model
        started, reference = time.perf_counter(), reference_for(training, place)
        passes.append(time.perf_counter() - started)
        return reference

    recipe.reference_for = timed
    for run in (folder / "warm", folder / "timed"):
        settings = {"batch_size": BATCH_SIZE, "num_train_epochs": 1, "cache_dir": run.with_suffix(".cache")}
        recipe.dpo(folder / "model", rows, run, max_length=MAX_LENGTH, **settings)
    seconds, before = passes[-1], 0
    for line in map(json.loads, (run / "metrics.jsonl").read_text().splitlines()):
        seconds, before = seconds + (line["num_tokens"] - before) / line["tokens_per_second"], line["num_tokens"]
    data = json.loads((run / "run.json").read_text())["data"]
    saved = data["shared_tokens"] / (data["shared_tokens"] + data["tokens"])
    return seconds, f"the reference took {passes[-1]:.1f} s, and sharing saved {saved:.1%} of the tokens"


def time_trl(folder, rows, settings):
    """The second of two epochs, in which the reference runs beside the policy."""
    import datasets
    import torch
    import transformers
    import trl

    ends = []

    class Clock(transformers.TrainerCallback):
        def on_epoch_end(self, *_, **__):
            torch.get_device_module().synchronize()
            ends.append(time.perf_counter())

    on_gpu = torch.cuda.is_available()
    settings = settings | {"gradient_checkpointing": False, "use_cpu": not on_gpu, "bf16": on_gpu}
    settings |= {"per_device_train_batch_size": BATCH_SIZE, "num_train_epochs": 2, "max_length": MAX_LENGTH}
    arguments = trl.DPOConfig(str(folder / "trl"), report_to="none", save_strategy="no", disable_tqdm=True, **settings)
    load, dtype = transformers.AutoModelForCausalLM.from_pretrained, torch.bfloat16 if on_gpu else torch.float32
    policy, reference = (load(folder / "model", dtype=dtype) for _ in range(2))
    data = datasets.Dataset.from_list(rows)
    trl.DPOTrainer(policy, reference, args=arguments, train_dataset=data, callbacks=[Clock]).train()
    return ends[1] - ends[0], "with no recomputation"


def time_one(name, folder):
    import torch

    rows = json.loads((folder / "pairs.json").read_text())
    seconds, remark = time_packtrain(folder, rows) if name == "packtrain" else time_trl(folder, rows, PEERS[name])
    memory = (f"{peak() / 2**30:.1f}" for peak in (torch.cuda.max_memory_allocated, torch.cuda.max_memory_reserved))
    print(f"{name:<11}{len(rows) / seconds:6.1f} pairs/s  {' GiB allocated, '.join(memory)} reserved; {remark}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="ShareGPT pairs in a JSON list (default: generated long prompts)")
    parser.add_argument("--peers", nargs="*", choices=list(PEERS), default=list(PEERS))
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tiny", action="store_true", help="one step of a tiny model, to try the script on a CPU")
    parser.add_argument("--time", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.time:
        time_one(options.time[0], Path(options.time[1]))
        return
    with tempfile.TemporaryDirectory() as folder:
        print(f"{write_inputs(options, Path(folder))} pairs", flush=True)
        for name in ("packtrain", *options.peers):
            done = subprocess.run([sys.executable, __file__, "--time", name, folder], capture_output=True, text=True)
            print(
                f"{name} failed: {done.stderr[-1500:]}" if done.returncode else done.stdout.splitlines()[-1], flush=True
            )


if __name__ == "__main__":
    main()
