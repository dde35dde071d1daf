"""Times packtrain beside its peers on one GPU. See docs/performance.md."""

import argparse
import json
import os
import signal
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from plan import COMPARISONS, ON_REQUEST, is_own
from turns import Contender

HERE = Path(__file__).resolve().parent
STARTUP_SECONDS = 300
_ON_PAIRS = "dpo", "reward", "distill"  # which read --dpo-data
_FIGURES = {  # a result's key: its unit and its format
    "milliseconds": (1, "{:8.1f} ms"),
    "pairs_per_second": (1, "{:.1f} pairs/s"),
    "ratio": (1, "{:.2f} x its products"),
    "scratch_bytes": (2**20, "{:,.0f} MiB of scratch"),
    "hidden_error": (1, "errors {:.1e}"),
    "weight_error": (1, "{:.1e}"),
    "peak_allocated_bytes": (2**30, "{:.2f} GiB allocated"),
    "peak_reserved_bytes": (2**30, "{:.2f} reserved"),
    "share_of_peak": (1, "{:.1%} of peak"),
    "trained_parameters": (1, "{:,.0f} trained"),
    "expert_imbalance": (1, "busiest expert {:.2f} x the mean"),
    "first_step_seconds": (1, "first step {:.1f} s"),
    "reference_seconds": (1, "reference {:.2f} s"),
    "cold_pairs_per_second": (1, "cold {:.1f} pairs/s"),
    "share_of_tokens_saved": (1, "{:.1%} of tokens saved"),
    "share_waiting_for_data": (1, "{:.1%} waiting for data"),
    "generated_tokens": (1, "{:,.0f} tokens generated"),
    "sampling_seconds": (1, "in {:.3f} s"),
    "logprob_gap": (1, "log-probabilities {:.1e} apart"),
    "first_loss": (1, "first loss {:.5f}"),
}


def chosen_rows(comparison, options):
    def is_chosen(name):
        if is_own(name):
            return options.fp8 or "fp8" not in name
        return (comparison.kind, name) not in ON_REQUEST if options.peers is None else name in options.peers

    return [{"group": g, "name": name} for g, names in comparison.groups.items() for name in names if is_chosen(name)]


def processes(comparison, rows):
    """Each one's script and rows. A peer patches transformers, so it needs a process of its own."""
    if comparison.kind == "loss":
        return [("peer_loss.py", rows)]
    own = (f"own_{comparison.kind}.py", [row for row in rows if is_own(row["name"])])
    return [own, *((f"peer_{comparison.kind}.py", [row]) for row in rows if not is_own(row["name"]))]


def start(options, scratch, cleanup):
    """Returns the processes that write input files, and each comparison's contenders."""
    inherited = [str(Path(each).resolve()) for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each]

    def launch(script, job, extra_path):
        path = [str(extra_path.resolve()), *inherited] if extra_path else inherited
        process = Contender(HERE / script, job, Path(tempfile.mkdtemp(dir=scratch), "work"), path)
        cleanup.callback(process.stop)
        return process

    writers, contenders = {}, {}
    for title in dict.fromkeys(options.comparisons or COMPARISONS):
        comparison = COMPARISONS[title]
        has_data = comparison.kind in (*_ON_PAIRS, "grpo", "images")
        rows, inputs = chosen_rows(comparison, options), title if has_data else comparison.workload
        job = {"workload": comparison.workload, "tiny": options.tiny, "inputs": str(scratch / inputs)}
        if inputs not in writers and (has_data or any("unsloth" in row["name"] for row in rows)):
            pairs = "generated" if title == "dpo-long-prompts" else None
            pairs = str(options.dpo_data) if title in _ON_PAIRS else pairs
            data = {"pairs": pairs, "prompts": str(options.grpo_data) if title == "grpo" else None}
            data["has_teacher"] = title == "distill"
            script = "image_inputs.py" if comparison.kind == "images" else "inputs.py"
            writers[inputs] = launch(script, job | {"tokenizer": options.tokenizer, **data}, None)
        for script, some in processes(comparison, rows):
            extra_path = options.unsloth_path if "unsloth" in some[0]["name"] else options.peer_path
            contenders.setdefault(title, []).append(launch(script, job | {"rows": some}, extra_path))
    return writers, contenders


def add_ratios(group):
    timed = {name: result for name, result in group.items() if "failed" not in result}
    if peers := [name for name in timed if not is_own(name)]:
        fastest = min(peers, key=lambda name: timed[name]["milliseconds"])
        for result in timed.values():
            result |= {"fastest_peer": fastest, "speedup": timed[fastest]["milliseconds"] / result["milliseconds"]}


def describe(result):
    if "failed" in result:
        return f"failed: {result['failed']}"
    known = (key for key in _FIGURES if result.get(key) is not None)
    return "  ".join(_FIGURES[key][1].format(result[key] / _FIGURES[key][0]) for key in known)


def compare(options, scratch, cleanup):
    """Returns the results by comparison, group and name."""
    started, report = time.monotonic(), {}

    def say(line):
        print(f"{time.monotonic() - started:4.0f} s  {line}", flush=True)

    writers, contenders = start(options, scratch, cleanup)
    for name, writer in writers.items():
        if failure := writer.wait_until_ready(started + STARTUP_SECONDS):
            say(f"The files for {name} were not written. {failure}")
        writer.stop()
    for contender in (each for some in contenders.values() for each in some):
        contender.wait_until_ready(started + STARTUP_SECONDS)
    for title, some in contenders.items():
        say(title)
        groups = report[title] = {}
        patience = options.patience or COMPARISONS[title].patience
        for row, result in (each for contender in some for each in contender.take_turn(patience)):
            say(f"  {row['group']:<18} {row['name']:<30}{describe(result)}")
            groups.setdefault(row["group"], {})[row["name"]] = result
            add_ratios(groups[row["group"]])
            if options.output:
                options.output.write_text(json.dumps(report, indent=2))
        for group, results in groups.items():
            trained = {each["trained_parameters"] for each in results.values() if "trained_parameters" in each}
            if len(trained) > 1:
                say(f"  {group}: the rows train different numbers of parameters, so a ratio compares unequal work")
            for name, result in results.items():
                if is_own(name) and "speedup" in result:
                    peer, device = result["fastest_peer"], result["device"]
                    say(f"  {group}: {name} has {result['speedup']:.3f} times the speed of {peer} on the {device}")
    return report


def read_options():
    names = {name for each in COMPARISONS.values() for some in each.groups.values() for name in some}
    peers = sorted(name for name in names if not is_own(name))
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("comparisons", nargs="*", metavar="WORKLOAD", help=f"some of {', '.join(COMPARISONS)} (default: all)")
    add("--peers", nargs="*", choices=peers, metavar="PEER", help=f"only these, or none, of {', '.join(peers)}")
    add("--no-fp8", dest="fp8", action="store_false", help="leave out packtrain's FP8 rows")
    add("--peer-path", type=Path, help="a folder with TRL, Liger, Cut Cross-Entropy and fla, if they are not installed")
    add("--unsloth-path", type=Path, help="a folder with Unsloth and the older TRL that it needs")
    add("--dpo-data", type=Path, help="for dpo, reward and distill: ShareGPT pairs, such as dpo_en_demo.json")
    add("--grpo-data", type=Path, help="for grpo: JSON lines with a question each, such as GSM8K's")
    add(
        "--tokenizer",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="for the workloads with data, and Unsloth; a name or a folder",
    )
    add("--patience", type=float, help="seconds to wait for one result (default: 120, or 600 where peers autotune)")
    add("--tiny", action="store_true", help="tiny models, to try the scripts, even on a CPU")
    add("--output", type=Path, help="a JSON file, written again after each result")
    options = parser.parse_args()
    if unknown := set(options.comparisons) - COMPARISONS.keys():
        parser.error(f"there is no workload {min(unknown)}; choose among {', '.join(COMPARISONS)}")
    for title in {*_ON_PAIRS, "grpo"} & {*(options.comparisons or COMPARISONS)}:
        method = "dpo" if title in _ON_PAIRS else title
        if not ((path := getattr(options, f"{method}_data")) and path.is_file()):
            parser.error(f"{title} needs data; give --{method}-data a file, or name the other workloads")
        setattr(options, f"{method}_data", path.resolve())
    if options.output and (options.output.is_dir() or not options.output.parent.is_dir()):
        parser.error("give --output a file's name, in a folder that exists")
    if Path(options.tokenizer).exists():
        options.tokenizer = str(Path(options.tokenizer).resolve())
    return options


def main():
    options = read_options()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that no contender is left on the GPU
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, ExitStack() as cleanup:
        report = compare(options, Path(scratch), cleanup)
    results = (result for groups in report.values() for group in groups.values() for result in group.values())
    sys.exit(any("failed" in result for result in results))


if __name__ == "__main__":
    main()
