"""Plays a batch's episodes and has them rewarded. Each rank takes whole groups, and all get the result."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from packtrain.data.prompts import Prompt
from packtrain.distributed.mesh import Ranks
from packtrain.engine.shortage import as_shortage
from packtrain.methods.episodes.episode import Episode, episode_metrics
from packtrain.methods.episodes.play import Play
from packtrain.methods.episodes.runner import EpisodeRunner
from packtrain.methods.rl.groups import Groups
from packtrain.methods.rl.options import GrpoOptions
from packtrain.methods.rl.rewards.reward import Completion
from packtrain.methods.rl.rewards.scoring import Rewards, Scores, TrainerState

logger = logging.getLogger(__name__)


class Rollout(NamedTuple):
    groups: Groups
    metrics: dict[str, float]  # the time, the turns and calls, and what the rewards logged
    shown: list[dict[str, Any]]  # the first few episodes


class Rollouts:
    def __init__(
        self, runner: EpisodeRunner, rewards: Rewards, ranks: Ranks, options: GrpoOptions, *, rows: int
    ) -> None:
        """Where there are images, a call of a reward has at most so many `rows`, since it gets them all decoded."""
        self._runner = runner
        self._rewards = rewards
        self._ranks = ranks
        self._options = options
        self._most_with_images = rows * options.num_generations
        self._has_warned = False

    def __call__(self, prompts: Sequence[Prompt], seeds: Sequence[int], state: TrainerState) -> Rollout:
        ranks = self._ranks
        own = ranks.share_of(len(prompts))
        # The ranks wait on the host, with no time limit, so a slow tool cannot fail the others.
        with ranks.together(), as_shortage(ranks):
            before = self._rewards.retried
            share = *self._played(prompts[own], seeds[own], state), self._rewards.retried - before
        by_rank, scores_by_rank, times, retried = zip(*ranks.gather(share), strict=True)
        episodes, scores = [*chain(*by_rank)], [*chain(*scores_by_rank)]
        self._runner.report_errors(episodes)
        is_rewarded = np.array([each.finish_reason != "error" for each in episodes])
        values = np.full((len(episodes), len(self._rewards.names)), np.nan)
        values[is_rewarded] = np.concatenate([each.values for each in scores])
        masks_cut = self._options.mask_truncated_completions
        groups = Groups.of([each.tokens for each in prompts], episodes, values, masks_cut=masks_cut)
        self._warn_if_unrewarded(np.isnan(values).all(1) & is_rewarded, prompts)
        logged = [each.metrics for each in scores]
        metrics = {name: float(np.mean([*chain(*(each.get(name, ()) for each in logged))])) for name in chain(*logged)}
        metrics["sampling/seconds"] = max(times)
        if any(retried):
            metrics["rewards/retried_calls"] = sum(retried)
        if self._options.has_tools_or_environment:
            metrics |= episode_metrics(episodes)
        shown = self._shown(episodes, scores, groups)
        return Rollout(groups, metrics, list(islice(shown, self._options.num_completions_to_log)))

    def _played(
        self, prompts: Sequence[Prompt], seeds: Sequence[int], state: TrainerState
    ) -> tuple[list[Episode], list[Scores], float]:
        """The episodes, the scores of those that had no error, and the seconds spent on playing."""
        episodes: list[Episode] = []
        scores = []
        seconds = 0.0
        started = time.perf_counter()
        for plays in self._runner.play(prompts, seeds):
            seconds += time.perf_counter() - started
            episodes += (play.episode for play in plays)
            at_once = self._most_with_images if any(play.row.images for play in plays) else len(plays)
            for first in range(0, len(plays), at_once):
                batch = [_for_rewards(play) for play in plays[first : first + at_once] if not play.episode.error]
                scores.append(self._rewards.score(batch, state))
            started = time.perf_counter()
        return episodes, scores, seconds

    def _warn_if_unrewarded(self, is_silent: NDArray[np.bool_], prompts: Sequence[Prompt]) -> None:
        if is_silent.any() and not self._has_warned:
            self._has_warned = True
            place = prompts[int(is_silent.argmax()) // self._options.num_generations].place
            logger.warning("%s: every reward returned None for a completion. Such completions do not count.", place)

    def _shown(self, episodes: list[Episode], scores: Sequence[Scores], groups: Groups) -> Iterator[dict[str, Any]]:
        extras = (
            {column: values[at] for column, values in each.extras.items()}
            for each in scores
            for at in range(len(each.values))
        )
        totals = groups.totals(self._rewards.weights, len(episodes) // self._options.num_generations)
        for episode, total, rewards in zip(episodes, totals.flat, groups.rewards, strict=True):
            reply = episode.reply
            parts = {"content": reply.text} if isinstance(episode.prompt, str) else reply.message
            apart = {key: value for key, value in parts.items() if key not in ("role", "content")}
            yield {
                "prompt": episode.prompt,
                "completion": parts.get("content", ""),
                **episode.shown(),
                "reward": _known(total),
                "rewards": dict(zip(self._rewards.names, map(_known, rewards), strict=True)),
                "extra": apart | ({} if episode.finish_reason == "error" else next(extras)),
            }


def _for_rewards(play: Play) -> Completion:
    episode, reply = play.episode, play.episode.reply
    answer = None if episode.finish_reason == "length" else reply.parts.content
    row = play.row._replace(given=episode.prompt)
    return Completion(
        row, reply.text, episode.token_ids, episode.messages, reply.readable, answer, play.session, reply.parts.calls
    )


def _known(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
