import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers

from packtrain.inference.sequence import StopTexts
from tests.support import tiny

TEXTS = st.text("ab \n😀饕é", min_size=1, max_size=30)


def with_byte_fallback():
    """Of Llama 2's kind."""
    pieces = ["▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    core = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True))
    core.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    core.decoder = decoders.Sequence(steps)
    return core


@pytest.mark.parametrize("core", [with_byte_fallback(), tiny.tokenizer().backend_tokenizer], ids=["fallback", "bytes"])
@given(prompt=TEXTS, text=TEXTS, stop=st.text("a \n😀", min_size=1, max_size=2), burst=st.sampled_from([1, 3, 8]))
def test_it_ends_with_the_token_that_completes_the_text(core, prompt, text, stop, burst):
    encoding, watcher = core.encode(text), StopTexts([stop], core.encode(prompt).ids, core.decode)
    expected = None
    if stop in text:
        last = text.index(stop) + len(stop) - 1
        expected = max(at for at, (start, _) in enumerate(encoding.offsets) if start <= last)
    bursts = (
        (first, watcher.first_in(encoding.ids[first : first + burst])) for first in range(0, len(encoding), burst)
    )
    assert next((first + at for first, at in bursts if at is not None), None) == expected
