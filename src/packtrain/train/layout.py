"""The names in a run folder, and the version of its format. Imports no torch."""

FORMAT_VERSION = 1
METRICS, EVENTS, REFERENCE = "metrics.jsonl", "events.jsonl", "reference"
COMPLETIONS = "completions.jsonl"
WANDB_RUN = "wandb/run-id"
METHOD_STATE = "method"  # the stem of a checkpoint's file
