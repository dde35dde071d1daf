import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch

from packtrain import Engine, Sampler, attach
from packtrain.data.images.processing import ImageProcessor
from packtrain.models.vision.tower import Tower
from packtrain.tools.serve import images
from tests.support import seeing
from tests.support.serving import PATIENCE, serving, wait_until

URLS = [seeing.data_url(seeing.picture(seed)) for seed in range(3)]


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    return Engine(seeing.save_model(tmp_path_factory.mktemp("model")))


@pytest.fixture(scope="module")
def server(engine):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(images, "_MOST_DECODED", 1)  # so that a place which is not given back stops the next request
        with serving(engine) as server:
            yield server


def chat(*urls, text="Which boat?"):
    parts = [{"type": "image_url", "image_url": {"url": url, "detail": "low"}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def ask(server, messages):
    reply = server.client.chat.completions.create(
        model="tiny", messages=messages, max_tokens=4, temperature=0, extra_body={"return_token_ids": True}
    )
    return reply.choices[0].token_ids


def test_replies_are_the_samplers_for_each_image(server, engine):
    chats = [chat(URLS[0]), chat(URLS[1]), chat(*URLS[:2]), chat(), chat(URLS[0])]
    expected = [each.token_ids for each in Sampler(engine).generate(chats, temperature=0, max_new_tokens=4)]
    assert expected[0] != expected[1]
    assert [ask(server, each) for each in chats] == expected


def test_a_request_names_no_file_or_address_and_keeps_to_the_limits(server, tmp_path):
    seeing.picture().save(path := tmp_path / "there.png")
    for messages, status, words in [
        *((chat(url), 400, "Give it as a data URL") for url in (str(path), path.as_uri(), f"{server.url}/models")),
        (chat(URLS[0][:-400]), 400, "is damaged"),
        (chat(*URLS * 11), 400, "33 images, and the limit is 32"),
        (chat(URLS[0] + "A" * 2**25), 413, "limit of 32 MiB"),
        (chat(URLS[0], text="a" * 2**22), 413, "Without its images"),
    ]:
        with pytest.raises(openai.APIStatusError, match=words) as refusal:
            ask(server, messages)
        assert refusal.value.status_code == status
    large = seeing.data_url(seeing.picture(size=(1200, 1000)))
    assert len(large) > 2**22
    assert ask(server, chat(large))


def test_other_clients_are_answered_while_an_image_is_decoded(server, monkeypatch):
    has_begun, may_end, inputs = threading.Event(), threading.Event(), ImageProcessor.inputs

    def held(*arguments):
        has_begun.set()
        assert may_end.wait(PATIENCE)
        return inputs(*arguments)

    monkeypatch.setattr(ImageProcessor, "inputs", held)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(ask, server, chat(URLS[2]))
        assert has_begun.wait(PATIENCE)
        assert ask(server, chat())
        assert not waiting.done()
        may_end.set()
        assert waiting.result()


def test_an_image_that_the_tower_fails_on_ends_only_its_own_request(engine, monkeypatch):
    bad = chat(URLS[0], seeing.data_url(seeing.picture(size=(64, 64))))
    good = [chat(seeing.data_url(seeing.picture(7))), chat()]
    expected = [each.token_ids for each in Sampler(engine).generate(good, temperature=0, max_new_tokens=4)]
    forward = Tower.forward

    def short_of_memory(self, images):
        if any(each.total > 100 for each in images):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return forward(self, images)

    monkeypatch.setattr(Tower, "forward", short_of_memory)
    monkeypatch.setattr(images, "_MOST_DECODED", 2)
    with serving(engine) as server, ThreadPoolExecutor(3) as pool:
        step = server.worker.sampler.step
        monkeypatch.setattr(server.worker.sampler, "step", list)  # until all are queued, the bad one first
        asked = []
        for messages in (bad, *good):
            asked.append(pool.submit(ask, server, messages))
            wait_until(lambda: len(server.worker._jobs) == len(asked))
        monkeypatch.setattr(server.worker.sampler, "step", step)
        assert [each.result() for each in asked[1:]] == expected
        with pytest.raises(openai.InternalServerError, match="vision tower failed on image 2: CUDA out of memory"):
            asked[0].result()


def test_live_weights_get_the_trainers_tower_in_any_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    seeing.save_model(tmp_path / "model")
    trainer = Engine("model", share_weights=tmp_path / "s")
    trainer.prepare()
    (own,) = Sampler(trainer).generate([chat(URLS[0])], temperature=0, max_new_tokens=4)
    monkeypatch.chdir(tmp_path / "model")
    with attach(tmp_path / "s") as live, serving(live) as server:
        assert ask(server, chat(URLS[0])) == own.token_ids
    trainer.close()
