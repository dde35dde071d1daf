"""Reading run folders."""

import json


def metrics_of(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def repeatable_metrics_of(folder):
    varying = (
        "tokens_per_second",
        "data_wait_seconds",
        "share_of_peak",
        "memory/",
        "sampling/seconds",
        "eval_sampling/seconds",
    )
    return [{key: value for key, value in line.items() if not key.startswith(varying)} for line in metrics_of(folder)]


def events_of(folder, kind=None):
    events = map(json.loads, (folder / "events.jsonl").read_text().splitlines())
    return [event for event in events if kind in (None, event["kind"])]


def contents_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def record_of(folder):
    return json.loads((folder / "run.json").read_text())
