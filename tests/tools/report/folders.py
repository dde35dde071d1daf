"""Run folders written by hand."""

import json

GIB = 2**30


def write_lines(path, rows):
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def steps(count, **more):
    return [
        {"step": step, "loss": 2 / step, "grad_norm": 1.5, "learning_rate": 2e-5, "tokens_per_second": 9e3, **more}
        for step in range(1, count + 1)
    ]


def completion(step, **more):
    usual = {"prompt": "It is", "completion": f"step {step}", "finish_reason": "stop", "reward": 1.0, "advantage": 0.5}
    return {"step": step, **usual, "rewards": {"number": 1.0}, "extra": {}, **more}


def evaluated(count, **metrics):
    """Steps from 0. `metrics` has each metric's value by step."""
    lines = [{"step": 0}, *steps(count)]
    return [line | {name: by[line["step"]] for name, by in metrics.items() if line["step"] in by} for line in lines]


def reply(step, prompt, text, **more):
    usual = {"eval": True, "prompt_id": prompt, "expected": "Wick", "advantage": None}
    return completion(step, prompt=[{"role": "user", "content": prompt}], completion=text, **usual | more)


def write_run(folder, metrics=None, events=None, completions=None, **record):
    folder.mkdir(parents=True)
    (folder / "run.json").write_text(json.dumps({"format_version": 1, "method": "sft", **record}))
    for name, rows in {"metrics.jsonl": metrics, "events.jsonl": events, "completions.jsonl": completions}.items():
        if rows is not None:
            write_lines(folder / name, rows)
    return folder


def write_run_full_of(text, folder):
    """`text` stands in every place where a run folder has some."""
    process = {"pid": 7, "owner": text, "name": text, "bytes": GIB}
    memory = {"request_bytes": GIB, "parts": {text: GIB}, "other_processes": [process], "snapshot": text}
    return write_run(
        folder,
        steps(30, **{text: 1.0, f"eval_{text}": 1.0, "memory/peak_bytes": GIB}),
        [{"kind": text, "step": 3, "message": text}, {"kind": "out_of_memory", "step": 9, "memory": memory}],
        [
            completion(1, prompt=text, completion=text, rewards={text: None}, extra={text: text, "list": [1]}),
            completion(2, prompt=[{"role": text, "content": text}], finish_reason=text),
            reply(30, "Who?", text, expected=text, rewards={text: 1, "number": 0}) | {"prompt": f"{'?' * 200} {text}"},
        ],
        best={"step": 30, "metric": f"eval_{text}"},
        method=text,
        device=text,
        settings={"model": text, text: [text], "output_dir": str(folder)},
        versions={text: text},
        data={"shape": text, "dropped": {text: 2}, "lengths": {"64": 3}, "sources": [{"name": text}]},
        plan={"peak_bytes": GIB, "parts": {text: GIB}, "recompute": text},
    )
