import pytest
import torch
from torch.nn import functional

from packtrain.batch import Layout, Segment
from packtrain.ops.conv import ConvPlan, gated_conv

# Forks one token after a root, one token into a branch, at a segment's end, and a sequence that adds nothing
SEGMENTS = [(-1, 0, 7), (0, 1, 3), (1, 2, 1), (0, 7, 2), (0, 4, 0), (-1, 0, 1), (0, 1, 2), (-1, 0, 4)]
LAYOUT = Layout(tuple(map(Segment._make, SEGMENTS)))


@pytest.mark.parametrize(("channels", "taps", "has_bias"), [(24, 3, False), (1030, 4, True), (8, 2, True)])
def test_a_tree_equals_torchs_convolution_of_each_sequence(route, channels, taps, has_bias):
    def reference(gates, weight, bias):
        outputs = []
        for segment, path in zip(LAYOUT.segments, LAYOUT.paths, strict=True):
            in_gate, out_gate, values = gates[path].T.chunk(3)
            mixed = functional.conv1d(
                functional.pad(in_gate * values, (taps - 1, 0)), weight[:, None], bias, groups=channels
            )
            outputs.append((out_gate * mixed).T[segment.start :])
        return torch.cat(outputs)

    plan = ConvPlan.of(LAYOUT, taps, torch.device(route.device))
    inputs = route.normal(20, 3 * channels, seed=0), route.normal(channels, taps, seed=1)
    route.check(
        lambda *each: gated_conv(*each, plan), reference, *inputs, route.normal(channels, seed=2) if has_bias else None
    )
