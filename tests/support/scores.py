"""A reward that depends only on the step, so that a test decides which evaluation is best."""

SCORES = [9.0, 2.0, 1.0, 5.0, 3.0, 4.0, 4.0, 3.0, 2.0, 6.0, 6.0]  # by step, from 0


def scripted(completions, trainer_state):
    return [SCORES[trainer_state.global_step]] * len(completions)
