"""Times `packtrain reward` for compare.py: a warm epoch. Loading, tokenising and saving are not timed, as for TRL."""

from contextlib import suppress
from itertools import pairwise

from own_dpo import TrainedError, Watch, arguments_for, figures
from setting import serve

import packtrain
from packtrain.methods.reward.method import RewardModelling


def measure(row):
    watch, (places, options) = Watch(), arguments_for(row)
    with watch.from_start_of(RewardModelling), suppress(TrainedError):
        packtrain.reward(*places, **options)
    cold, *warm = (end - begin for begin, end in pairwise(watch.times))
    return figures(watch, min(warm), cold)


if __name__ == "__main__":
    serve(measure)
