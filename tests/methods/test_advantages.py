import numpy as np

from packtrain.methods.rl.advantages import advantages_of


def test_a_reward_that_is_its_groups_mean_but_for_rounding_gets_no_advantage():
    advantages, _ = advantages_of(np.array([[0.1, 0.2, 0.3]]), "group")
    assert np.sign(advantages).tolist() == [[-1, 0, 1]]
