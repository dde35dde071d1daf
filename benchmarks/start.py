"""Times `packtrain sft` from the command's start to the end of its first step, with cold caches and warm ones."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from packtrain.tools.bench.workloads import WORKLOADS

PATIENCE_SECONDS = 150


def save_model(folder, name, tokenizer, *, tiny):
    """Returns the device's name."""
    import torch
    from shrunk import shrunk
    from transformers import AutoTokenizer

    from packtrain.engine.device import default_device, device_name
    from packtrain.models.hf.pretrained import config_json
    from packtrain.models.hf.weights import random_decoder
    from packtrain.storage.tensor_files import write_tensors

    tokenizer = AutoTokenizer.from_pretrained(tokenizer)
    config = (shrunk(WORKLOADS[name], len(tokenizer)) if tiny else WORKLOADS[name]).config()
    config.vocab_size = max(config.vocab_size, len(tokenizer))
    model = random_decoder(config, torch.empty(0, device=default_device(), dtype=torch.bfloat16))
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_bytes(config_json(config, torch.bfloat16))
    write_tensors(folder, "model", {name: each[rows] for name, each, rows in model.named_slices()})
    return device_name(model.device)


def first_step(command, run, environment):
    """Its seconds, or None if it never came, and each line of the command's output with its time."""
    started, lines, seconds, metrics = time.monotonic(), [], None, run / "metrics.jsonl"

    def note(line):
        lines.append([time.monotonic() - started, line])
        print("{:6.2f} s  {}".format(*lines[-1]), flush=True)

    def listen():
        for line in child.stdout:
            note(line.rstrip())

    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
    child = subprocess.Popen([*command, "--output-dir", run], env=environment, **output)
    listener = threading.Thread(target=listen, daemon=True)
    listener.start()
    try:
        while time.monotonic() - started < PATIENCE_SECONDS:
            has_ended = child.poll() is not None
            if metrics.exists() and metrics.read_bytes().endswith(b"\n"):
                seconds = time.monotonic() - started
                break
            if has_ended:
                break
            time.sleep(0.01)
    finally:
        child.kill()  # asked politely, it would write a checkpoint first
        child.wait()
    listener.join(5)
    note("The first step has ended." if seconds else "No step was taken.")
    return {"seconds": seconds, "lines": lines}


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to packtrain sft.")
    add = parser.add_argument
    add("--data", nargs="+", required=True, metavar="FILE", help="as for packtrain sft")
    add("--workload", choices=WORKLOADS, default="notebook", help="whose model is trained (default: %(default)s)")
    add("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    add("--tiny", action="store_true", help="a tiny model, to try the script on a CPU")
    add("--output", type=Path, help="a JSON file")
    options, passed_on = parser.parse_known_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that no child is left on the GPU
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        report = {"device": save_model(scratch / "model", options.workload, options.tokenizer, tiny=options.tiny)}
        caches = {name: str(scratch / name) for name in ("TRITON_CACHE_DIR", "PACKTRAIN_CACHE")}
        arguments = ["sft", "--model", scratch / "model", "--data", *options.data, *passed_on]
        for state in ("cold", "warm"):
            print(f"{state} caches, on the {report['device']}", flush=True)
            command = [sys.executable, "-m", "packtrain", *arguments]
            report[state] = first_step(command, scratch / state, os.environ | caches)
            if options.output:
                options.output.write_text(json.dumps(report, indent=2))
    sys.exit(None in (report["cold"]["seconds"], report["warm"]["seconds"]))


if __name__ == "__main__":
    main()
