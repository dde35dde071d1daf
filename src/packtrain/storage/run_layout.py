"""The names in a run folder, and the version of its format. Imports no torch."""

FORMAT_VERSION = 2  # in 1, --seed chose the held-out rows, and the model was always the last step's
METRICS = "metrics.jsonl"
EVENTS = "events.jsonl"
REFERENCE = "reference"
COMPLETIONS = "completions.jsonl"
WANDB_RUN = "wandb/run-id"
# On S3, a marker with this prefix tells an interrupted save or removal from a checkpoint that has lost its state.json.
UNFINISHED = ".unfinished-"
METHOD_STATE = "method"  # the stem of a checkpoint's file
