"""Times `packtrain distill` on given answers for compare.py: a warm epoch, without loading, tokenising and saving."""

from contextlib import suppress
from itertools import pairwise

from own_dpo import TrainedError, Watch, arguments_for, figures
from setting import chosen_chats, serve

import packtrain
from packtrain.methods.distill.method import Distill


def measure(row):
    watch, ((model, pairs, folder), options) = Watch(), arguments_for(row)
    options |= {"teacher_model": model.with_name("teacher"), "teacher_fp8": "fp8" in options}
    with watch.from_start_of(Distill), suppress(TrainedError):
        packtrain.distill(model, chosen_chats(pairs), folder, lmbda=0, train_on="last", **options)
    cold, *warm = (end - begin for begin, end in pairwise(watch.times))
    return figures(watch, min(warm), cold)


if __name__ == "__main__":
    serve(measure)
