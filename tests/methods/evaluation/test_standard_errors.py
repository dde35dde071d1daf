import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from packtrain.methods.classify.labels import SINGLE
from packtrain.methods.classify.method import OBJECTIVES
from packtrain.methods.evaluation.errors import Influence, derived_influences


def jackknife(metric, count):
    left_out = np.array([metric(np.arange(count) != row) for row in range(count)])
    return left_out.std() * np.sqrt(count - 1)


@given(st.lists(st.tuples(st.floats(-5, 5), st.floats(-5, 5)), min_size=2, max_size=20))
def test_a_mean_and_a_paired_difference_have_the_textbook_errors(pairs):
    first, second = np.array(pairs).T
    rows, ones = np.arange(len(pairs)), np.ones(len(pairs))
    one, other = Influence.on_ratio(rows, first, ones), Influence.on_ratio(rows[::-1], second[::-1], ones)
    for found, values in ((one, first), (other.minus(one), second - first)):
        assert found.standard_error == pytest.approx(values.std(ddof=1) / np.sqrt(len(values)), abs=1e-9)


def test_tokens_are_clustered_by_their_rows():
    generator = np.random.default_rng(0)
    rows = np.repeat(np.arange(400), generator.integers(1, 30, 400))
    losses = generator.normal(size=400)[rows] + 0.1 * generator.normal(size=len(rows))
    error = Influence.on_ratio(rows, losses, np.ones(len(rows))).standard_error
    assert error == pytest.approx(jackknife(lambda kept: losses[kept[rows]].mean(), 400), rel=0.02)
    assert error > 3 * losses.std() / np.sqrt(len(losses))


def test_a_row_without_a_value_is_left_out_and_one_row_has_no_error():
    rows, ones = np.arange(3), np.ones(3)
    assert Influence.on_ratio(rows, np.array([0, np.nan, 1]), ones).standard_error == pytest.approx(0.5)
    assert np.isnan(Influence.on_ratio(rows, np.array([np.nan, np.nan, 1]), ones).standard_error)


def test_f1_has_the_jackknifes_error_even_if_a_class_never_occurs():
    generator, derive = np.random.default_rng(0), OBJECTIVES[SINGLE].derive
    true = generator.integers(3, size=500)
    said = np.where(generator.random(500) < 0.6, true, generator.integers(3, size=500))
    true, said = np.eye(4)[true], np.eye(4)[said]
    sums = {"loss": np.zeros(500), "hits": true * said, "mentions": true + said}

    def f1(kept):
        return float(derive({name: torch.tensor(each[kept].mean(0)) for name, each in sums.items()})["f1_macro"])

    found = derived_influences(derive, np.arange(500), sums, np.ones(500))
    assert found["f1_macro"].standard_error == pytest.approx(jackknife(f1, 500), rel=0.02)
