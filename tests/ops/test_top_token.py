import pytest
import torch

from packtrain.ops.head import Head
from packtrain.ops.tiles import Logits
from packtrain.ops.top_token import top_tokens


@pytest.mark.parametrize("rows", [0, 1, 2100])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_top_token_is_the_first_highest_logit_whatever_the_blocks(rows, dtype):
    device, generator = "cuda" if torch.cuda.is_available() else "cpu", torch.Generator().manual_seed(0)
    # Small whole numbers make the logits exact, and many of them equal.
    hidden, weight, bias = (
        torch.randint(-3, 4, shape, generator=generator).to(device, dtype) for shape in ((rows, 16), (331, 16), (331,))
    )
    expected = (hidden.double() @ weight.double().T + bias.double()).cpu().argmax(1)
    for scratch in (None, 2**12, 2**19):
        head = Head(Logits(weight, bias, softcap=30.0, temperature=2.0), scratch_bytes=scratch)
        assert torch.equal(top_tokens(head, hidden).cpu(), expected)
