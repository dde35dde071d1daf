"""Times 64 streaming clients of `packtrain serve` on Qwen3-4B's shape, beside the sampler alone on the same work.

The clients are threads of another process, and each asks for 512 tokens after a prompt of 128. Weights and prompts are
random, and each round has new prompts, so that none is cached. It prints one JSON line, from the rounds' medians.
"""

import argparse
import json
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from http.client import HTTPConnection
from statistics import median

import numpy as np

from packtrain.config.serving import ServeOptions
from packtrain.tools.serve.access import listen

HOST, NAME = "127.0.0.1", "random"


def stream(port, new_tokens, prompt):
    """The tokens that one client got, and the chunks with text that they came in."""
    body = {"model": NAME, "prompt": prompt, "max_tokens": new_tokens, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    with closing(HTTPConnection(HOST, port)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        if response.status != 200:
            raise RuntimeError(response.read().decode())
        *chunks, last = (json.loads(line[6:]) for line in response if line.startswith(b"data: {"))
    return last["usage"]["completion_tokens"], sum(bool(each["choices"][0]["text"]) for each in chunks)


def clients(port, new_tokens, prompts):
    started = time.perf_counter()
    with ThreadPoolExecutor(len(prompts)) as pool:
        tokens, chunks = map(sum, zip(*pool.map(partial(stream, port, new_tokens), prompts), strict=True))
    seconds = time.perf_counter() - started
    if tokens != len(prompts) * new_tokens:
        raise RuntimeError("Some replies were cut short, so their time would mean nothing.")
    return tokens / seconds, tokens / chunks


def alone(sampler, new_tokens, prompts):
    started = time.perf_counter()
    completions = sampler.generate(prompts, max_new_tokens=new_tokens, ignore_eos=True)
    return sum(len(each.token_ids) for each in completions) / (time.perf_counter() - started)


def served(server, port, new_tokens, rounds):
    """The server samples on this thread, as in the command."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        results = [pool.submit(clients, port, new_tokens, prompts) for prompts in rounds]
        results[-1].add_done_callback(lambda _: server.worker.stop())
        server.run()
        return [each.result() for each in results]


def engine_for(workload):
    """Its tokenizer has a word for each token, so that there is text to stream."""
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    from packtrain.tools.bench.generation import sampling_engine

    engine = sampling_engine(workload)
    core = Tokenizer(models.WordLevel({f"w{token}": token for token in range(engine.model.vocabulary)}, "w0"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="w0")
    engine.pretrained = replace(engine.pretrained, tokenizer=tokenizer)
    return engine


def main():
    # The clients' process imports this file too, and needs no torch.
    from packtrain.engine.device import device_name
    from packtrain.tools.bench import shapes
    from packtrain.tools.bench.workloads import WORKLOADS
    from packtrain.tools.serve.server import Server

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3, help="after one that warms up")
    parser.add_argument("--model", help="a name, a folder or a config.json, whose shape replaces Qwen3-4B's")
    parser.add_argument("--tiny", action="store_true", help="a tiny model and short replies, to try the script")
    options = parser.parse_args()
    shape, prompt_tokens, new_tokens = (shapes.TINY, 8, 16) if options.tiny else (shapes.QWEN3_4B, 128, 512)
    workload = replace(WORKLOADS["notebook"], shape=shape, generated=(prompt_tokens, new_tokens))
    engine = engine_for(workload.shaped_like(options.model) if options.model else workload)
    size = (options.rounds + 1, options.clients, prompt_tokens)
    rounds = np.random.default_rng(0).integers(engine.model.vocabulary, size=size).tolist()

    with listen(HOST, 0) as listener:
        server = Server(engine, ServeOptions(model=NAME), listener, None)
        _, *own = (alone(server.worker.sampler, new_tokens, prompts) for prompts in rounds)
        _, *results = served(server, listener.getsockname()[1], new_tokens, rounds)
    speed, tokens_per_chunk = map(median, zip(*results, strict=True))
    result = {"device": device_name(engine.device), "clients": options.clients, "tokens_per_chunk": tokens_per_chunk}
    result |= {"sampler_tokens_per_second": median(own), "served_tokens_per_second": speed}
    print(json.dumps(result | {"share": speed / median(own)}))


if __name__ == "__main__":
    main()
