from contextlib import closing

import numpy as np

from packtrain.data.prompts import Prompt
from packtrain.methods.rl.options import RewardOptions
from packtrain.methods.rl.rewards.reward import Completion
from packtrain.methods.rl.rewards.scoring import Rewards, TrainerState
from packtrain.methods.user_code.loading import Loader
from packtrain.methods.user_code.threads import BackgroundLoop


def rows_of(*columns, given="It is"):
    return [Prompt(np.zeros(1, np.int32), given, each, f"a.jsonl, line {at}") for at, each in enumerate(columns, 1)]


def score(rewards, rows, texts=None):
    texts = texts or [f"text {at}" for at in range(len(rows))]
    batch = [
        Completion(row, text, list(text.encode()), [{"role": "assistant", "content": text}], text, text)
        for row, text in zip(rows, texts, strict=True)
    ]
    return rewards.score(batch, TrainerState(3, 10, 0.5))


def rewards_of(specs, loop=None, **options):
    return Rewards(RewardOptions(reward=specs, **{"reward_retries": 0} | options), Loader(), loop or BackgroundLoop())


def scored(specs, rows, texts=None, **options):
    with closing(BackgroundLoop()) as loop:
        rewards = rewards_of(specs, loop, **options)
        rewards.check(rows)
        return score(rewards, rows, texts)
