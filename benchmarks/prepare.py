"""Times the preparation of data: beside TRL's, on a second start, and as the corpus grows. See docs/performance.md."""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS = 100_000
BATCH_TOKENS, MICRO_BATCH_TOKENS = 65_536, 8_192


class Prose:
    """Words of the model's vocabulary by Zipf's law. One in twenty is a number, nearly always a new one."""

    def __init__(self):
        from transformers import AutoTokenizer

        vocabulary = AutoTokenizer.from_pretrained(MODEL).get_vocab()
        words = [token[1:] for token in sorted(vocabulary, key=vocabulary.get) if token[0] == "Ġ"]
        self._words = np.array([word for word in words if word.isascii() and word.isalpha()], object)
        self._shares = np.cumsum(1 / np.arange(3, len(self._words) + 3))
        self.random = np.random.default_rng(0)

    def __call__(self, median_words):
        random = self.random
        count = 1 + int(random.lognormal(np.log(median_words), 0.8))
        words = self._words[self._shares.searchsorted(random.random(count) * self._shares[-1])]
        numbers = random.random(count) < 0.05
        words[numbers] = random.integers(10**6, size=numbers.sum()).astype(str)
        words += random.choice(np.array(["", ",", ".", ".\n\n"], object), count, p=[0.87, 0.06, 0.06, 0.01])
        return " ".join(words)


def write_chats(path):
    prose = Prose()
    with path.open("w") as file:
        for _ in range(CHATS):
            roles = [("user", 20), ("assistant", 60)] * prose.random.integers(1, 4)
            messages = [{"role": role, "content": prose(median)} for role, median in roles]
            print(json.dumps({"messages": messages}), file=file)


def write_corpus(path, size):
    prose = Prose()
    with path.open("w") as file:
        while file.tell() < size:
            file.writelines(json.dumps({"text": prose(250)}) + "\n" for _ in range(100))


def time_packtrain(data, scratch):
    """From the file to the first step's examples, as `sft` goes."""
    from packtrain.config.commands import InspectOptions
    from packtrain.config.training import StepOptions
    from packtrain.data.corpus import Corpus, prepare_all
    from packtrain.data.packing import pack
    from packtrain.data.sources import open_sources
    from packtrain.data.steps import StepPlan
    from packtrain.data.tokenize.encoding import Encoder
    from packtrain.models.hf.pretrained import Pretrained

    options = InspectOptions(model=MODEL, data=data, cache_dir=scratch)
    model = Pretrained.open(MODEL)
    started = time.perf_counter()
    encoder = Encoder(model.tokenizer, options, MICRO_BATCH_TOKENS, model.vocabulary)
    prepared = prepare_all(open_sources(options)[0], encoder, options)
    plan = StepPlan(Corpus(prepared, seed=0), StepOptions(batch_tokens=BATCH_TOKENS, num_train_epochs=1))
    assert plan[1].examples
    result = {"seconds": time.perf_counter() - started, "tokens": prepared[0].summary["tokens"]} | peak_memory()
    if prepared[0].summary["shape"] == "messages":
        steps = (pack(plan[number].examples, MICRO_BATCH_TOKENS, split=True)[0] for number in range(1, plan.total + 1))
        sizes = [sum(tree.example.num_tokens for tree in trees) for step in steps for trees in step[:-1]]
        result |= {"mean_fill": np.mean(sizes) / MICRO_BATCH_TOKENS, "least_fill": min(sizes) / MICRO_BATCH_TOKENS}
    return result


def time_trl(data, scratch, *, same_job):
    """From the file to a built trainer, around a model small enough to cost nothing."""
    from datasets import load_dataset
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(MODEL, num_hidden_layers=1, hidden_size=18))
    options = SFTConfig(
        scratch,
        max_length=MICRO_BATCH_TOKENS,
        assistant_only_loss=same_job,
        packing=same_job,
        dataset_num_proc=len(os.sched_getaffinity(0)),
        use_cpu=True,
        bf16=False,
    )
    started = time.perf_counter()
    dataset = load_dataset("json", data_files=data, split="train", cache_dir=scratch)
    SFTTrainer(model, options, train_dataset=dataset, processing_class=tokenizer)
    return {"seconds": time.perf_counter() - started} | peak_memory()


def peak_memory():
    kinds = {"peak_mib": resource.RUSAGE_SELF, "worker_peak_mib": resource.RUSAGE_CHILDREN}
    return {name: resource.getrusage(kind).ru_maxrss >> 10 for name, kind in kinds.items()}


CONTENDERS = {
    "packtrain": time_packtrain,
    "trl": lambda *where: time_trl(*where, same_job=True),
    "trl-unmasked": lambda *where: time_trl(*where, same_job=False),
}


def report(title, contender, data, scratch):
    done = subprocess.run([sys.executable, __file__, "--one", contender, data, scratch], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr[-3000:])
    figures = json.loads(done.stdout.splitlines()[-1])
    print(f"{title:<38}", "  ".join(f"{name} {round(value, 4):,}" for name, value in figures.items()), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["chats", "scale"])
    parser.add_argument("--chats", type=Path, help="a JSONL file of messages, instead of generated ones")
    parser.add_argument("--one", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        print(json.dumps(CONTENDERS[options.one[0]](*options.one[1:])))
        return
    print(f"{len(os.sched_getaffinity(0))} cores")
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        if options.only != "scale":
            if (chats := options.chats) is None:
                write_chats(chats := scratch / "chats.jsonl")
            print(f"chats, {chats.stat().st_size / 1e6:.0f} MB")
            report("  packtrain", "packtrain", chats, scratch / "packtrain")
            report("  packtrain, second start", "packtrain", chats, scratch / "packtrain")
            report("  TRL, masks and packing", "trl", chats, scratch / "trl")
            report("  TRL, neither", "trl-unmasked", chats, scratch / "trl-unmasked")
        if options.only != "chats":
            for megabytes in (100, 300, 1000):
                write_corpus(corpus := scratch / "corpus.jsonl", megabytes * 10**6)
                report(f"text, {megabytes} MB", "packtrain", corpus, scratch / "packtrain")


if __name__ == "__main__":
    main()
