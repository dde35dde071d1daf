"""Epochs, steps, mixing and holding out."""

from collections import Counter
from itertools import chain

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from packtrain import Example
from packtrain.config.training import StepOptions
from packtrain.data import corpus
from packtrain.data.corpus import shuffled
from packtrain.data.steps import StepPlan
from packtrain.data.workload import Trees, Workload
from tests.support.data import corpus_of


def numbered(lengths, first=0):
    """Each example's tokens are its number."""
    return [Example.of(([number] * length, [1] * length)) for number, length in enumerate(lengths, first)]


def numbers(examples):
    return [int(example.sequences[0].tokens[0]) for example in examples]


def steps_of(mixed, **options):
    plan = StepPlan(mixed, StepOptions(**options))
    return [plan[number] for number in range(1, plan.total + 1)]


@given(st.integers(1, 3000), st.integers(0, 9))
def test_a_shuffle_is_a_permutation_and_any_part_of_it_can_be_had_alone(count, key):
    order = shuffled(np.arange(count), count, key)
    assert sorted(order) == list(range(count))
    assert shuffled(np.arange(count)[::7], count, key).tolist() == order[::7].tolist()


def test_a_shuffle_mixes_well():
    firsts = Counter(int(shuffled(np.array([0]), 5, key)[0]) for key in range(1000))
    assert all(150 < firsts[value] < 250 for value in range(5))
    order = shuffled(np.arange(10_000), 10**12, 0)
    assert abs(np.corrcoef(order[:-1], order[1:])[0, 1]) < 0.03
    assert np.histogram(order, 10, (0, 10**12))[0].min() > 880


@given(
    st.lists(st.integers(1, 20), min_size=1, max_size=25),
    st.sampled_from(["batch_size", "batch_tokens"]),
    st.integers(1, 30),
    st.integers(1, 30),
)
def test_each_epoch_has_every_example_once_in_steps_that_are_as_full_as_they_can_be(lengths, unit, size, block):
    def amount(examples):
        return len(examples) if unit == "batch_size" else sum(example.num_tokens for example in examples)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(corpus, "BLOCK", block)
        steps = steps_of(corpus_of(numbered(lengths)), num_train_epochs=2, **{unit: size})
    for epoch in (0, 1):
        seen = [example for step in steps if epoch < step.epoch <= epoch + 1 for example in step.examples]
        assert sorted(numbers(seen)) == list(range(len(lengths)))
    for step, following in zip(steps, [*steps[1:], None], strict=True):
        assert amount(step.examples) <= size or len(step.examples) == 1
        assert step.epoch % 1 == 0 or amount(step.examples + following.examples[:1]) > size


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({"num_train_epochs": 1}, [4, 4, 2]),
        ({"num_train_epochs": 1.5}, [4, 4, 2, 4, 4]),
        ({"max_steps": 10}, [4, 4, 2] * 3 + [4]),
    ],
)
def test_the_length_of_a_run(options, sizes):
    assert [len(step.examples) for step in steps_of(corpus_of(numbered([2] * 10)), batch_size=4, **options)] == sizes


def test_the_order_is_fixed_by_the_seed_and_the_epoch():
    """Stored runs resume on these orders, so they must never change."""
    sources = numbered([2] * 4), numbered([2] * 4, 4)
    plain, weighted = corpus_of(*sources, seed=42), corpus_of(*sources, seed=42, weights=[2, 1], held_fraction=0.25)
    orders = [numbers(step.examples) for mixed in (plain, weighted) for step in steps_of(mixed, num_train_epochs=2)]
    assert orders == [[4, 7, 1, 6, 2, 5, 0, 3], [0, 3, 1, 5, 7, 2, 6, 4], [4, 2, 0, 2, 3, 6], [0, 0, 3, 4, 7, 2]]


def test_weights_give_each_source_its_share_and_a_large_one_is_gone_through_in_turn():
    mixed = corpus_of(numbered([2] * 30), numbered([2] * 10, 100), weights=[1, 3])
    epochs = [numbers(step.examples) for step in steps_of(mixed, batch_size=40)]
    assert [sum(number < 100 for number in epoch) for epoch in epochs] == [10, 10, 10]
    assert Counter(chain(*epochs)) == dict.fromkeys(range(30), 1) | dict.fromkeys(range(100, 110), 9)


@given(st.lists(st.integers(1, 3), min_size=4, max_size=20), st.integers(0, 9))
def test_held_out_rows_are_apart_from_the_rest_with_all_their_parts(parts, seed):
    mixed = corpus_of(
        [tuple(numbered([2], row) * count) for row, count in enumerate(parts)], seed=seed, held_fraction=0.3
    )
    held, (step,) = (
        numbers(store[index] for store, index in mixed.held_out),
        steps_of(mixed, batch_size=99, num_train_epochs=1),
    )
    assert len(set(held)) == round(0.3 * len(parts))
    assert not set(held) & set(numbers(step.examples))
    assert Counter(held + numbers(step.examples)) == dict(enumerate(parts))


def test_trees_count_for_the_demand_also_outside_its_sample_of_steps():
    def tree(trunk, branches):
        return Example.of(*(([1] * trunk + [number], [1] * (trunk + 1)) for number in range(branches)))

    packed = Example.joined(numbered([3] * 9))
    mixed = corpus_of([*numbered([2] * 500), tree(40, 2), packed, tree(5, 4)], numbered([2]), [tree(7, 3)])
    workload = Workload.of_run(StepPlan(mixed, StepOptions(batch_size=1)), mixed.held_out, 99, per_token=True)
    assert all(example.num_tokens == 2 for step in workload.steps for example in step)
    assert workload.trees == Trees(forks=3, trunk=40)


def test_the_shortest_sequence_of_any_source_is_known_unless_there_are_too_many(monkeypatch):
    packed = Example.joined(numbered([6, 3, 5], 3))
    plan = StepPlan(corpus_of(numbered([9, 7, 8]), [packed]), StepOptions(batch_size=1, max_steps=1))
    assert plan.least_tokens() == 3
    monkeypatch.setattr("packtrain.data.steps._MOST_EXAMPLES_SCANNED", 5)
    assert plan.least_tokens() == 0


def test_the_largest_step_is_found_among_the_epochs_that_are_scanned(monkeypatch):
    corpus, options = corpus_of(numbered(range(2, 40))), StepOptions(batch_size=3, num_train_epochs=2.5)
    plan = StepPlan(corpus, options)
    tokens = [sum(each.num_tokens for each in plan[number].examples) for number in range(1, plan.total + 1)]
    assert plan.most_tokens() == (39, max(tokens))
    for first in range(1, plan.total + 1):
        assert plan.largest_step(first) == tokens.index(max(tokens[first - 1 :]), first - 1) + 1

    monkeypatch.setattr("packtrain.data.steps._MOST_EXAMPLES_SCANNED", 2**12)  # one epoch, of 13 steps
    plan = StepPlan(corpus, options)
    assert plan.most_tokens() == (39, 3 * 39)
    assert (plan.largest_step(1), plan.largest_step(20)) == (tokens.index(max(tokens[:13])) + 1, 20)
