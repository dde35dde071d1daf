"""What the runs' evaluations say side by side: figures and replies before and after, and whether they compare."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from packtrain.tools.report.panels import says_how_good
from packtrain.tools.report.records import Completion
from packtrain.tools.report.runs import Run
from packtrain.tools.report.units import PLAIN
from packtrain.wording import counted

MOST_PROMPTS = 12
_LEADING = ("eval_loss", "eval_reward", "eval_accuracy", "eval_mean_token_accuracy")
_GREATER_IS_BETTER = re.compile(r"(reward|accuracy|accuracies|rewards/.+/mean|rewards/margins|f1)$")


class Change(NamedTuple):
    before: str  # empty without an evaluation at step 0
    after: str
    trend: str  # better, worse, or empty where that is not known


def changes_of(runs: Sequence[Run]) -> dict[str, list[Change | None]]:
    """For each metric, each run's value before training and at its best step. Those that choose a best come first."""
    deciding = {run.best.metric for run in runs if run.best}
    names = {name for run in runs for name in run.metrics if name.startswith("eval_") and says_how_good(name)}
    if len(parts := {name for name in names if name.startswith("eval_rewards/")}) == 1 and "eval_reward" in names:
        names -= parts  # it only repeats the reward
    ordered = sorted(names | deciding, key=lambda name: (name not in deciding, name not in _LEADING, name))
    rows = {name: [_change(run, name) for run in runs] for name in ordered}
    return {name: cells for name, cells in rows.items() if any(cells)}


def _change(run: Run, name: str) -> Change | None:
    if run.best is None or (series := run.metrics.get(name)) is None or (after := series.at(run.best.step)) is None:
        return None
    if (before := series.at(0)) is None:
        return Change("", PLAIN(after), "")
    is_greater_better = False if name.endswith("loss") else True if _GREATER_IS_BETTER.search(name) else None
    if name == run.best.metric:
        is_greater_better = run.best.greater_is_better
    is_unclear = is_greater_better is None or PLAIN(before) == PLAIN(after)
    trend = "" if is_unclear else "better" if (after > before) == is_greater_better else "worse"
    return Change(PLAIN(before), PLAIN(after), trend)


def comparison_notices(runs: Sequence[Run]) -> list[str]:
    """Says so unless all evaluated runs are known to have been evaluated on the same rows."""
    evaluated = [run for run in runs if any(name.startswith("eval_") for name in run.metrics)]
    alike: defaultdict[tuple[str, int], list[str]] = defaultdict(list)
    for run in evaluated:
        if rows := run.record.evaluation:
            alike[rows.fingerprint, rows.rows].append(run.name)
    notices = []
    if len(alike) > 1:
        sets = [f"{' and '.join(names)} on {counted(count, 'row')}" for (_, count), names in alike.items()]
        notices.append(
            f"The runs were evaluated on different rows, or on different tokens of them: {'; '.join(sets)}. Their "
            "figures may not compare. To score their models on the same data, use packtrain eval."
        )
    if len(evaluated) > 1 and (unknown := [run.name for run in evaluated if not run.record.evaluation]):
        notices.append(
            f"The evaluation's rows are not recorded for {' and '.join(unknown)}, and may differ between the runs."
        )
    return notices


@dataclass
class Question:
    asked: Completion  # the first that was logged for it, with its prompt and the expected answer
    replies: dict[Run, list[Completion]] = field(default_factory=dict)  # in the order of their steps


def questions_of(runs: Sequence[Run]) -> list[Question]:
    """The logged evaluation prompts, each with every run's replies. Those that most runs have come first."""
    questions: dict[str, Question] = {}
    for run in runs:
        for each in run.replies:
            questions.setdefault(each.prompt_id, Question(each)).replies.setdefault(run, []).append(each)
    return sorted(questions.values(), key=lambda question: -len(question.replies))[:MOST_PROMPTS]
