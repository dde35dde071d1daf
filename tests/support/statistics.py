import torch


def assert_drawn_from(tokens, probabilities):
    """Pearson's test at a level of 1e-4, with the rare tokens pooled. An impossible token fails it at once."""
    counts, expected = torch.bincount(tokens, minlength=len(probabilities)).double(), probabilities * len(tokens)
    assert not counts[expected == 0].any()
    common = expected >= 10
    counts, expected = (torch.cat([each[common], each[~common].sum()[None]]) for each in (counts, expected))
    statistic = ((counts - expected).square() / expected)[expected > 0].sum()
    assert common.sum() >= 2
    assert torch.special.gammaincc(((expected > 0).sum().double() - 1) / 2, statistic / 2) > 1e-4
