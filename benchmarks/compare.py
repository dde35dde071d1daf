"""Times packtrain beside its peers on one GPU, each in a process of its own. See docs/performance.md."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
SCRATCH = tempfile.TemporaryDirectory()  # Unsloth writes into the working folder, and loads its model from there
# packtrain's flags, and the peers on the same batches. Unsloth pads, so it gets rows of one length, its best case.
STEPS = {
    "changing batches": ([], ["trl+compile", "trl+liger"]),
    "equal rows": (["--equal-rows"], ["unsloth"]),
}
LORA_STEPS = {
    "equal rows, recomputed": (["--equal-rows", "--gradient-checkpointing"], ["unsloth+checkpointing"]),
    "changing batches, recomputed": (["--gradient-checkpointing"], []),
    "changing batches, recomputed, in 4 bits": (["--gradient-checkpointing", "--load-in-4bit"], []),
}


def run(arguments, extra_path=None, **variables):
    """The JSON on the last line of a contender's output, or why it failed."""
    paths = [extra_path, *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    environment = os.environ | variables | {"PYTHONPATH": os.pathsep.join(str(Path(p).resolve()) for p in paths if p)}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=SCRATCH.name, env=environment, capture_output=True, text=True
    )
    if done.returncode:
        return {"failed": done.stderr[-1500:]}
    return json.loads(done.stdout.splitlines()[-1])


def time_step(name, flags, options):
    if name == "packtrain":
        return run(["-m", "packtrain", "bench", "--workload", options.workload, "--only", "step", "--json", *flags])
    path = options.unsloth_path if name.startswith("unsloth") else options.peer_path
    return run([HERE / "peer_step.py", options.workload, name], path, TOKENIZER=options.tokenizer)


def compare_steps(options):
    results = {}
    for batches, (flags, peers) in (STEPS | (LORA_STEPS if options.workload == "lora8b" else {})).items():
        print(f"\n{options.workload} step, {batches}")
        for name in ("packtrain", *(peer for peer in peers if peer in options.peers)):
            result = time_step(name, flags, options)
            step = results.setdefault(batches, {})[name] = result.get("step", result)
            if "failed" in step:
                print(f"  {name} failed: {step['failed']}", flush=True)
                continue
            allocated, reserved = (step[f"peak_{kind}_bytes"] / 2**30 for kind in ("allocated", "reserved"))
            print(
                f"  {name:<22}{step['milliseconds']:7.1f} ms  {allocated:5.1f} GiB allocated, {reserved:.1f} reserved"
                f"  first step {step['first_step_seconds']:.1f} s",
                flush=True,
            )
    return results


def compare_losses(options):
    results = run([HERE / "peer_loss.py"], options.peer_path)
    if "failed" in results:
        print(f"\nthe loss comparison failed: {results['failed']}")
        return results
    for shape, contenders in results.items():
        print(f"\nloss alone, {shape}")
        for name, loss in contenders.items():
            if "failed" in loss:
                print(f"  {name} failed: {loss['failed']}")
                continue
            print(
                f"  {name:<20}{loss['milliseconds']:7.2f} ms"
                f"  {loss['ratio']:.2f} x {loss['products_milliseconds']:.2f} ms"
                f"  {loss['scratch_bytes'] / 2**20:6.0f} MiB of scratch"
                f"  error {loss['hidden_error']:.1e}, {loss['weight_error']:.1e}"
            )
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["step", "loss"])
    parser.add_argument("--workload", choices=["notebook", "lora8b"], default="notebook", help="for whole steps")
    peers = [name for _, names in (STEPS | LORA_STEPS).values() for name in names]
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers, help="the peers for whole steps")
    parser.add_argument("--peer-path", help="a folder with TRL, Liger and Cut Cross-Entropy, if they are not installed")
    parser.add_argument("--unsloth-path", help="a folder with Unsloth and the older TRL that it needs")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="any; Unsloth needs one")
    parser.add_argument("--output", type=Path, help="also write the results to this JSON file")
    options = parser.parse_args()
    if Path(options.tokenizer).exists():
        options.tokenizer = str(Path(options.tokenizer).resolve())

    report = {"device": run(["-c", "import json, torch; print(json.dumps(torch.cuda.get_device_name()))"])}
    if not isinstance(report["device"], str):
        sys.exit("The comparison needs a CUDA card. `packtrain bench` also runs on the CPU.")
    print(report["device"])
    if options.only != "step":
        report["loss"] = compare_losses(options)
    if options.only != "loss":
        report["step"] = compare_steps(options)
    if options.output:
        options.output.write_text(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
