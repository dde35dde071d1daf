"""Decodes the requests' images on threads of their own, so that neither the sampler nor a request of text waits."""

import asyncio
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from torch import Tensor

from packtrain.data.images.processing import Pixels
from packtrain.data.prompts import Prompt
from packtrain.data.tokenize.encoding import Encoder
from packtrain.tools.serve.bodies import Body, refusing
from packtrain.tools.serve.worker import Job

_THREADS = 4
_MOST_DECODED = 16  # requests whose pixels wait for their prefill; a small file can hold many pixels

Decoded = dict[int, Mapping[str, Tensor]]  # by digest


class ImagePrompts:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._threads = ThreadPoolExecutor(_THREADS, "images")
        self._places = asyncio.Semaphore(_MOST_DECODED)

    async def prompt_for(self, job: Job) -> Prompt:
        await self._places.acquire()
        decoded: Decoded = {}
        job.until_prefilled.callback(self._places.release)
        job.until_prefilled.callback(decoded.clear)
        return await asyncio.wrap_future(self._threads.submit(self._prepared, job.body, decoded))

    def _prepared(self, body: Body, decoded: Decoded) -> Prompt:
        prompt = body.prompt_for(self._encoder)
        with refusing():
            decoded |= {each.digest: each.compute() for each in prompt.pixels}
        pairs = zip(prompt.images, prompt.pixels, strict=True)
        return prompt._replace(images=tuple(replace(span, inputs=partial(_taken, decoded, own)) for span, own in pairs))


def _taken(decoded: Decoded, pixels: Pixels) -> Mapping[str, Tensor]:
    """A sequence that is preempted may need an image again."""
    return decoded.get(pixels.digest) or pixels.compute()
