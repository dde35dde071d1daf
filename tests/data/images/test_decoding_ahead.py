import threading
from collections import Counter
from contextlib import nullcontext
from functools import partial

import pytest
import torch

from packtrain.data.images.ahead import Decoder


class Images:
    """Stands in for decoding, with 100 bytes for each image."""

    def __init__(self):
        self.calls = []

    def compute(self, digest):
        self.calls.append((digest, threading.current_thread()))
        if digest < 0:
            raise ValueError("damaged")
        return {"pixel_values": torch.full([25], float(digest))}

    def of(self, digests):
        return {digest: partial(self.compute, digest) for digest in digests}


def settle():
    for thread in threading.enumerate():
        if thread.name == "images":
            thread.join()


def test_each_image_is_decoded_once_ahead_and_within_the_memory():
    images, decoder = Images(), Decoder(most_bytes=500)
    waits = []
    decoder.expect(images.of(range(40)))
    with decoder.timing_waits(lambda: waits.append(1) or nullcontext()):
        for digest, compute in images.of(range(40)).items():
            settle()
            assert min(5, 40 - digest) <= len(images.calls) - digest <= 5 + 8
            if digest == 20:
                decoder.expect(images.of(range(20, 40)))
                settle()
            assert decoder.take(digest, compute)["pixel_values"][0] == digest
        assert not waits
        assert Counter(digest for digest, _ in images.calls) == Counter(range(40))
        assert threading.current_thread() not in {thread for _, thread in images.calls}
        assert decoder.take(99, images.of([99])[99])["pixel_values"][0] == 99
        assert waits == [1]


def test_images_that_are_no_longer_expected_make_room():
    images, decoder = Images(), Decoder(most_bytes=100)
    for digest in (1, 2):
        decoder.expect(images.of([digest]))
        settle()
    assert [digest for digest, _ in images.calls] == [1, 2]


def test_a_failure_is_raised_where_its_image_is_taken():
    images, decoder = Images(), Decoder()
    decoder.expect(expected := images.of([-1, 1]))
    settle()
    assert decoder.take(1, expected[1])["pixel_values"][0] == 1
    with pytest.raises(ValueError, match="damaged"):
        decoder.take(-1, expected[-1])
