"""Trains on the same batches with fp32 master weights, in bf16 and in FP8, and compares the losses."""

import argparse
import json
import time
from dataclasses import replace
from pathlib import Path

from chart import REFERENCE, WINDOW, draw, gaps

RUNS = {REFERENCE: {"master_weights": True}, "bf16": {}, "FP8": {"fp8": True}, "fp32": {"dtype": "float32"}}
FP32_STEPS = 100  # it is slow, and serves only to show which of the others strays in the warm-up
# Low, and reached slowly: in a chaotic run any two roundings drift apart, and the gap would say nothing of either.
RATE_FROM_RANDOM, RATE_FROM_PRETRAINED, WARMUP_SHARE = 1e-4, 2e-5, 0.2


def read_steps(settings, tokenizer):
    """Each step's examples, and what the report says of the data."""
    from packtrain.data.corpus import Corpus, prepare_all, summary_of
    from packtrain.data.sources import open_sources
    from packtrain.data.steps import StepPlan
    from packtrain.data.tokenize.encoding import Encoder

    sources, _ = open_sources(settings)
    for source in sources:
        source.require("sft", "answers")
    prepared = prepare_all(sources, Encoder(tokenizer, settings, settings.max_length, len(tokenizer)), settings)
    plan = StepPlan(Corpus(prepared, settings.seed), settings)
    steps = [plan[number] for number in range(1, plan.total + 1)]
    facts = {"data": [Path(each.name).name for each in prepared], "data_tokens": summary_of(prepared)["tokens"]}
    trained_tokens = sum(int(store.sizes(index)) for step in steps for store, index in step.indices)
    facts |= {"trained_tokens": trained_tokens, "epochs": steps[-1].epoch}
    return [step.examples for step in steps], facts


def losses_of(engine, steps, settings, most=None):
    from packtrain.trainer.schedule import learning_rate

    losses = []
    for number, examples in enumerate(steps[:most], 1):
        engine.forward_backward(examples)
        metrics = engine.step(learning_rate(settings, number, len(steps)))
        if "skipped" in metrics:
            raise RuntimeError(f"Step {number} was not finite.")
        losses.append(metrics["loss"])
    return losses


def train(options):
    from transformers import AutoTokenizer

    from packtrain import Engine
    from packtrain.engine.device import default_device, device_name
    from packtrain.methods.sft.options import SftOptions
    from packtrain.ops.backend import has_fp8
    from packtrain.planner.gpu_memory import empty_cache
    from packtrain.tools.bench.step import random_engine
    from packtrain.tools.bench.workloads import WORKLOADS

    name, device = "tiny" if options.tiny else "notebook", default_device()
    tokenizer = AutoTokenizer.from_pretrained(options.tokenizer or options.model)
    workload = replace(WORKLOADS[name], shape=WORKLOADS[name].shape | {"vocab_size": len(tokenizer)})
    is_trained = options.model or options.first
    recipe = {
        "model": options.model or f"{name} with random weights",
        "max_steps": options.steps,
        "batch_tokens": options.batch_tokens,
        "max_length": options.batch_tokens // 2,
        "train_on": "all",
        "learning_rate": options.learning_rate or (RATE_FROM_PRETRAINED if is_trained else RATE_FROM_RANDOM),
        "warmup_steps": WARMUP_SHARE,
        "lr_scheduler_type": "cosine",
    }
    settings = SftOptions(**recipe, data=options.data, output_dir="never written")
    steps, facts = read_steps(settings, tokenizer)
    print("{trained_tokens:,} tokens, which is {epochs:.2f} epochs of {data_tokens:,}".format_map(facts), flush=True)
    engine = None if options.model else random_engine(workload, dtype="bfloat16")
    if options.first:  # a stand-in for pretrained weights
        before = settings.model_copy(update={"data": options.first, "learning_rate": RATE_FROM_RANDOM})
        losses_of(engine, read_steps(before, tokenizer)[0], before)
        facts["first"] = [Path(each).name for each in options.first]
    start = engine and engine.model.state_dict()
    report = recipe | facts | {"device": device_name(device), "losses": {}}
    for run, chosen in RUNS.items():
        if "fp8" in chosen and not has_fp8(device):
            print(f"{run}: the {report['device']} has none")
            continue
        started, given = time.monotonic(), {"dtype": "bfloat16"} | chosen
        engine = Engine(options.model, **given) if options.model else random_engine(workload, **given)
        if start is not None:
            engine.model.load_state_dict(start)
        losses = report["losses"][run] = losses_of(engine, steps, settings, FP32_STEPS if run == "fp32" else None)
        del engine
        empty_cache(device)
        options.output.write_text(json.dumps(report))
        print(f"{run}: from {losses[0]:.4f} to {losses[-1]:.4f} in {time.monotonic() - started:.0f} s", flush=True)
        for window in (WINDOW, 1) if run != REFERENCE else ():
            found = gaps(losses, report["losses"][REFERENCE], window)
            step = max(found, key=lambda each: abs(found[each]))
            print(f"  windows of {window}: largest gap {found[step]:+.3%} at {step}, final {found[len(losses)]:+.3%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    modes = parser.add_subparsers(dest="mode", required=True)
    add = modes.add_parser("train", help="write every step's loss").add_argument
    add("--data", nargs="+", required=True, metavar="FILE", help="as for packtrain sft; every token is scored")
    add("--model", help="a name or a folder (default: the notebook shape with random weights)")
    add("--first", nargs="+", metavar="FILE", help="other data, on which the random weights are trained beforehand")
    add("--tokenizer", help="a name or a folder (default: the model's)")
    add("--steps", type=int, default=300, help="(default: %(default)s)")
    add("--batch-tokens", type=int, default=1024, help="the most in a step (default: %(default)s)")
    add(
        "--learning-rate",
        type=float,
        help=f"(default: {RATE_FROM_RANDOM}, or {RATE_FROM_PRETRAINED} with --model or --first)",
    )
    add("--tiny", action="store_true", help="a tiny model, to try the script on a CPU")
    add("--output", type=Path, required=True, help="a JSON file, written again after each run")
    add = modes.add_parser("draw", help="draw the losses and their gaps").add_argument
    add("report", type=Path, help="the JSON file that train wrote")
    add("--output", type=Path, required=True, help="an SVG file")
    options = parser.parse_args()
    if options.output.is_dir() or not options.output.parent.is_dir():
        parser.error("give --output a file's name, in a folder that exists")
    if options.mode == "draw":
        options.output.write_text(draw(json.loads(options.report.read_text())["losses"]))
    elif not (options.model or options.tokenizer):
        parser.error("give --model, or for random weights --tokenizer")
    elif options.model and options.first:
        parser.error("--first is for random weights; leave out --model")
    elif options.steps <= WINDOW:
        parser.error(f"give more --steps than a window's {WINDOW}")
    else:
        train(options)


if __name__ == "__main__":
    main()
