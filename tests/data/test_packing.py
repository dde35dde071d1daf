from collections import Counter
from itertools import accumulate

from hypothesis import given
from hypothesis import strategies as st

from packtrain import Example
from packtrain.data.packing import KEYS_PER_TOKEN, Tree, collate, pack
from tests.support import tiny

# Three token ids make shared prefixes, repeats and nested forks common.
SEQUENCES = st.lists(st.tuples(st.integers(1, 3), st.sampled_from([0, 1, 2])), min_size=1, max_size=9)
EXAMPLES = st.lists(SEQUENCES, min_size=1, max_size=4).map(
    lambda all_: Example.of(*(zip(*s, strict=True) for s in all_))
)
FORESTS = st.lists(EXAMPLES, min_size=1, max_size=2).map(Example.joined)


def predictions(batch):
    """(sequence, the tokens that attention shows its row, target, weight), from the batch's tensors alone."""
    layout, scored, contexts = batch.layout, batch.scored, {}
    key_rows = list(range(len(batch.tokens))) if layout.key_rows is None else layout.key_rows.tolist()
    queries = [0, *accumulate(run.length for run in layout.segments)]
    keys = [0, *accumulate(run.keys for run in layout.segments)]
    for run in range(len(queries) - 1):
        for row in range(queries[run], queries[run + 1]):
            contexts[row] = key_rows[keys[run] : keys[run + 1] - (queries[run + 1] - 1 - row)]
    for row, target, weight, sequence in zip(
        scored.rows, scored.targets, scored.weights, scored.sequences, strict=True
    ):
        if weight:
            context = contexts[int(row)]
            assert batch.positions[context].tolist() == list(range(len(context)))
            yield int(scored.sequence_ids[sequence]), tuple(batch.tokens[context].tolist()), int(target), float(weight)


@given(st.lists(FORESTS, max_size=6), st.integers(1, 30), st.booleans(), st.integers(1, 3), st.booleans())
def test_every_prediction_is_made_once_from_its_own_context(examples, budget, split, ranks, padded):
    """So no attention and no label crosses a document: a last token predicts nothing."""
    plans = pack(examples, budget, split=split, ranks=ranks)
    assert len({len(plan) for plan in plans}) == 1
    made = Counter()
    for trees in (trees for plan in plans for trees in plan):
        batch = collate(trees, 16 if padded else 1)
        made.update(predictions(batch))
        if padded:
            real = sum(tree.example.num_tokens for tree in trees)
            assert len(batch.tokens) == sum(run.length for run in batch.layout.segments) == max(-(-real // 16), 1) * 16
        elif len(batch.tokens) > budget:
            assert len(trees) == 1
            assert not split or len(trees[0].example.sequences) == 1
    sequences = [sequence for example in examples for sequence in example.sequences]
    assert made == Counter(
        (number, tuple(tokens[:index].tolist()), tokens[index], weights[index])
        for number, (tokens, weights) in enumerate(sequences)
        for index in range(1, len(tokens))
        if weights[index]
    )


@given(st.integers(1, 200), st.lists(st.integers(1, 9), min_size=2, max_size=20), st.integers(1, 100))
def test_a_kept_trunk_is_repeated_only_if_the_branches_alone_exceed_the_budget(trunk, branches, budget):
    tree = tiny.tree(trunk, branches)
    (plan,) = pack([tree], budget, split=True, keeps_trunks=True)
    parts = [part.example for trees in plan for part in trees]
    assert (len(parts) == 1) == (sum(branches) <= budget)
    assert all(part.num_tokens <= trunk + budget or len(part.sequences) == 1 for part in parts)
    made = Counter(each for trees in plan for each in predictions(collate(trees)))
    assert made == Counter(predictions(collate([Tree(tree, 0)])))


@given(EXAMPLES)
def test_each_distinct_prefix_is_computed_once(example):
    prefixes = {tuple(tokens[: end + 1]) for tokens, _ in example.sequences for end in range(len(tokens))}
    assert len(collate([Tree(example, 0)]).tokens) == len(prefixes)


def test_documents_need_no_gather_and_gathered_keys_are_budgeted():
    assert collate([Tree(example, 0) for example in tiny.documents([3, 4])]).layout.key_rows is None
    (plan,) = pack([tiny.tree(50, [1] * 40)], 100, split=True)
    assert len(plan) > 1
    assert all(len(collate(trees).layout.key_rows) <= KEYS_PER_TOKEN * 100 for trees in plan)


@given(st.lists(st.integers(20, 900), min_size=30, max_size=60))
def test_no_example_would_fit_in_an_earlier_micro_batch(lengths):
    (plan,) = pack(tiny.documents(lengths), 2048, split=True)
    sizes = [[tree.example.num_tokens for tree in trees] for trees in plan]
    assert all(sum(sizes[a]) + min(sizes[b]) > 2048 for b in range(len(sizes)) for a in range(b))


def test_equal_ids_with_different_content_share_nothing_from_that_span_on():
    (plain,) = Example.of(([1, 2, 9, 9, 3, 4], [1] * 6)).sequences
    cat, dog = (plain.with_content(slice(2, 4), digest) for digest in (9, 2**100))
    example = Example.of(cat, dog, cat, plain, dog)
    assert [segment.start for segment in example.segments] == [0, 2, 6, 2, 6]
    assert [segment.start for segment in example.part(1, 5).segments] == [0, 2, 2, 6]
    assert collate([Tree(example.part(1, 3), 0)]).tokens.tolist() == [1, 2, 9, 9, 3, 4, 9, 9, 3, 4]
