"""Clients that leave, a trainer that goes on and ends, and the command from its start to Ctrl-C."""

import asyncio
import json
import re
import shlex
import signal
import subprocess
import sys
from collections import Counter
from threading import Event

import openai
import pytest

from packtrain import Engine, Sampler, attach
from packtrain.inference.sequence import SequenceState
from tests.support.generation import cache_of, prompts_of
from tests.support.live import take_step
from tests.support.real import ROOT, SMOL
from tests.support.serving import PATIENCE, serving, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of plain completions

GREEDY = {"model": "tiny", "temperature": 0, "extra_body": {"ignore_eos": True, "return_token_ids": True}}


def test_200_clients_of_which_a_third_leave(policy, monkeypatch):
    prompts = prompts_of([5 + at % 30 for at in range(200)])
    expected = Sampler(policy).generate(prompts, temperature=0, max_new_tokens=8, ignore_eos=True)
    decoding, endings, all_have_come = set(), {}, Event()
    extend, completion = SequenceState.extend, SequenceState.completion

    def noting_tokens(self, *columns):
        decoding.add(tuple(self.request.prompt))
        extend(self, *columns)

    def noting_the_end(self):
        endings[tuple(self.request.prompt)] = self.finish_reason
        return completion(self)

    async def stay(client, prompt, streams):
        response = await client.completions.create(prompt=prompt, max_tokens=8, stream=streams, **GREEDY)
        chunks = [each async for each in response] if streams else [response]
        return [token for each in chunks for token in each.choices[0].token_ids]

    async def leave(client, prompt, streams):
        async def read():
            response = await client.completions.create(prompt=prompt, max_tokens=4000, stream=streams, **GREEDY)
            async with response:
                async for _ in response:
                    pass

        reading = asyncio.create_task(read())
        while tuple(prompt) not in decoding and not reading.done():
            await asyncio.sleep(0.05)
        assert reading.cancel()

    async def all_clients(server):
        direct = openai.DefaultAsyncHttpxClient(trust_env=False)
        async with openai.AsyncOpenAI(base_url=server.url, api_key="-", max_retries=0, http_client=direct) as client:
            clients = ((stay if at % 3 else leave)(client, each, at % 2 == 0) for at, each in enumerate(prompts))
            results = asyncio.gather(*clients)
            await asyncio.to_thread(wait_until, lambda: server.app.queued == 200)
            all_have_come.set()
            return await results

    with serving(policy, max_sequences=64, kv_cache_mib=16) as server:
        sampler = server.worker.sampler
        step = sampler.step
        monkeypatch.setattr(SequenceState, "extend", noting_tokens)
        monkeypatch.setattr(SequenceState, "completion", noting_the_end)
        monkeypatch.setattr(sampler, "step", lambda: all_have_come.wait(PATIENCE) and step())
        results = asyncio.run(all_clients(server))
        wait_until(lambda: not server.app.queued and not server.worker._jobs)

        assert results == [each.token_ids if at % 3 else None for at, each in enumerate(expected)]
        assert Counter(endings.values()) == {"length": 133, "cancelled": 67}
        assert not any(sampler._queue)
        while sampler._queue._memory.prefixes.evict():
            pass
        cache = cache_of(sampler)
        assert cache.free == [cache.size.slots, *cache.size.pages.values()]


def test_live_weights_are_served_as_they_change_until_the_run_ends(model_folder, tmp_path):
    trainer = Engine(model_folder, share_weights=tmp_path / "s", learning_rate=0.1, dtype="float32")
    trainer.prepare()
    (prompt,), replies = prompts_of([40]), []
    with attach(tmp_path / "s") as live, serving(live) as server:
        for _ in range(2):
            (choice,) = server.client.completions.create(prompt=prompt, max_tokens=6, logprobs=0, **GREEDY).choices
            (own,) = Sampler(trainer).generate([prompt], temperature=0, max_new_tokens=6, ignore_eos=True)
            assert choice.token_ids == own.token_ids
            assert choice.logprobs.token_logprobs == pytest.approx(own.logprobs, abs=1e-4)
            replies.append(choice.token_ids)
            wait_until(lambda: cache_of(server.worker.sampler) is None)
            assert live._hold is None
            take_step(trainer)
        assert replies[0] != replies[1]

        trainer.close()
        with pytest.raises(openai.InternalServerError) as refusal:
            server.client.completions.create(prompt=prompt, **GREEDY)
        assert refusal.value.status_code == 503
        wait_until(lambda: server.failures)
    assert isinstance(server.failures[0], ConnectionError)


@pytest.mark.slow
def test_the_guide_with_an_adapter_and_ctrl_c(model_folder, tmp_path, capsys, monkeypatch):
    Engine(model_folder, lora_r=2).save(tmp_path / "adapter")
    page = (ROOT / "docs/serving.md").read_text().replace(SMOL, str(tmp_path / "adapter"))
    command, script = (re.search(rf"```{each}\n(.*?)```", page, re.DOTALL)[1] for each in ("sh", "python"))
    monkeypatch.delenv("PACKTRAIN_API_KEY", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    words = [sys.executable, "-m", *shlex.split(command.replace("8000", "0"))]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, cwd=tmp_path) as process:
        try:
            url = process.stdout.readline().strip()
            assert url.startswith("http://127.0.0.1:")
            exec(script.replace("http://127.0.0.1:8000/v1", url), {})
            process.send_signal(signal.SIGINT)
            _, errors = process.communicate(timeout=PATIENCE)
        finally:
            process.kill()
    assert capsys.readouterr().out
    assert (process.returncode, errors.splitlines()[-1]) == (130, "Stopped.")
    assert "Traceback" not in errors


@pytest.mark.slow
def test_the_benchmark_runs():
    command = [sys.executable, ROOT / "benchmarks/serving.py", "--tiny", "--rounds", "1"]
    result = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, timeout=300).stdout)
    assert result["tokens_per_chunk"] < 16  # so the replies came in pieces
