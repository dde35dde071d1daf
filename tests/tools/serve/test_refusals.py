"""Bad requests, the limits, and who may ask."""

import json
import re
import socket
from contextlib import closing
from http.client import HTTPConnection

import openai
import pytest

from packtrain import Engine
from packtrain.cli.main import main
from packtrain.tools.serve.access import KEY_VARIABLE, key_for
from tests.support.serving import PATIENCE, client_of, serving, wait_until
from tests.support.templates import TOOLS

GOOD = {"model": "tiny", "messages": [{"role": "user", "content": "the boat"}], "max_tokens": 1}
KEY = "a-key-for-this-test-only"


def post(server, body=GOOD, headers=(), path="/v1/chat/completions"):
    """The status, and the error if there is one."""
    with closing(HTTPConnection("127.0.0.1", server.port, timeout=PATIENCE)) as connection:
        raw = body if isinstance(body, bytes) else json.dumps(body)
        connection.request("POST", path, raw, {"Content-Type": "application/json", **dict(headers)})
        response = connection.getresponse()
        error = json.loads(response.read()).get("error")
    assert error is None or error.keys() == {"message", "type", "param", "code"}
    return response.status, error


def nested(levels):
    return {"a": nested(levels - 1)} if levels else 1


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"temprature": 1}, "no parameter temprature"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "1"}, "temperature"),
        ({"temperature": 1e-9}, "too near 0"),
        ({"top_p": 0}, "top_p"),
        ({"n": 129}, "128"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_completion_tokens": 2}, "differ"),
        ({"stop": [""]}, "stop"),
        ({"stop": ["a"] * 17}, "16"),
        ({"stop_token_ids": [10**30]}, "stop-token-ids"),
        ({"frequency_penalty": 0.5}, "no penalties"),
        ({"logit_bias": {"1": 2}}, "logit_bias"),
        ({"logprobs": True, "top_logprobs": 2}, "top_logprobs"),
        ({"response_format": {"type": "json_object"}}, "constrained"),
        ({"tools": TOOLS, "tool_choice": "required"}, "constrained"),
        ({"tools": TOOLS, "tool_choice": "none"}, "leave out the tools"),
        ({"tools": [{"type": "function", "function": {"name": "f", "strict": True}}]}, "strict"),
        ({"messages": []}, "messages"),
        ({"messages": [*GOOD["messages"], {"role": "assistant", "content": "a"}]}, "assistant's"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]}, "an image"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "not JSON"),
        ({"messages": [{"role": "user", "content": "x" * 4096}]}, "--max-length"),
        ({"chat_template_kwargs": nested(32)}, "32 levels"),
        ({"chat_template_kwargs": {"enable_thinkng": False}}, "Did you mean 'enable_thinking'?"),
        ({"chat_template_kwargs": {"add_generation_prompt": False}}, "cannot set 'add_generation_prompt'"),
        ({"reasoning_effort": "low"}, "'reasoning_effort', which the chat template never reads"),
        ({"repetition_penalty": 1.1}, "no penalties"),
        ({"messages": [{"role": "user", "content": "a", "mood": "calm"}]}, "mood is not understood. Remove it."),
        ({"messages": [{"role": "user"}]}, "content is missing"),
    ],
)
def test_a_bad_chat_is_refused_by_name(server, change, named):
    status, error = post(server, GOOD | change)
    assert (status, error["type"]) == (400, "invalid_request_error")
    assert named in error["message"]
    assert not re.search(r"\brow\b|--columns", error["message"])


@pytest.mark.parametrize("prompt", ["", [], ["a", "b"], [383], [-1], [10**30], [5] * 4096, None])
def test_a_bad_prompt_is_refused(server, prompt):
    assert post(server, {"model": "tiny", "prompt": prompt}, path="/v1/completions")[0] == 400


def test_tools_that_the_template_ignores_are_refused(model_folder):
    with serving(Engine(model_folder)) as server:
        status, error = post(server, GOOD | {"tools": TOOLS})
    assert status == 400
    assert "--chat-template" in error["message"]


def test_values_that_change_nothing_are_taken(server):
    neutral = {"frequency_penalty": 0.0, "logit_bias": {}, "response_format": {"type": "text"}, "tool_choice": "none"}
    neutral |= {"stop": None, "tools": None, "top_k": -1, "user": "me", "repetition_penalty": 1.0}
    neutral |= {"chat_template_kwargs": {"enable_thinking": nested(30)}, "service_tier": "auto", "modalities": ["text"]}
    neutral |= {"safety_identifier": "me", "prompt_cache_key": "mine"}
    assert post(server, GOOD | neutral) == (200, None)


def test_a_bad_body_or_route_is_refused(server):
    for raw in (b"", b"{", b"[]", b"\xff", b'{"temperature": NaN}', b"[" * 100_000):
        assert post(server, raw)[0] == 400
    assert post(server, json.dumps(GOOD).encode().ljust(4 << 20))[0] == 200
    assert post(server, json.dumps(GOOD).encode().ljust((4 << 20) + 1))[0] == 413
    assert post(server, path="/v1/embeddings")[0] == 404
    assert post(server, path="/v1/models")[0] == 405


def test_a_full_queue_refuses_until_a_client_leaves(policy):
    with serving(policy, max_queue=3) as server:
        endless = GOOD | {"max_tokens": 4000, "extra_body": {"ignore_eos": True}}
        with server.client.chat.completions.create(**endless, n=2, stream=True):
            assert [post(server, GOOD | {"n": n})[0] for n in (1, 2, 4)] == [200, 429, 400]
        wait_until(lambda: not server.app.queued)
        assert post(server, GOOD | {"n": 3})[0] == 200


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:9"}, 200),
        ({"Host": "[::1]:9", "Origin": "http://[::1]:9"}, 200),
        ({"Host": "page.example"}, 403),
        ({"Host": "127.0.0.1.page.example", "Origin": "http://127.0.0.1.page.example"}, 403),
        ({"Origin": "https://page.example"}, 403),
        ({"Origin": "http://127.0.0.1:9"}, 403),
        ({"Origin": "null"}, 403),
        ({"Content-Type": "text/plain"}, 415),
        ({"Content-Type": "application/json; charset=utf-8"}, 200),
    ],
)
def test_a_web_page_cannot_ask(server, headers, status):
    assert post(server, headers=headers)[0] == status


def test_a_key_is_needed_once_it_is_set_and_is_never_shown(policy, monkeypatch, capfd, caplog):
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    with serving(policy, key_for("127.0.0.1")) as server:
        assert server.client.chat.completions.create(**GOOD).choices
        assert post(server)[0] == post(server, headers={"Authorization": "Bearer é"})[0] == 401
        with client_of(server.url, KEY[:-1]) as stranger, pytest.raises(openai.AuthenticationError):
            stranger.models.list()
        status, error = post(server, GOOD | {"model": KEY}, {"Authorization": f"Bearer {KEY}", "Host": "gpu.example"})
    assert status == 404
    assert KEY not in "".join([error["message"], caplog.text, *capfd.readouterr()])


@pytest.mark.parametrize(
    ("host", "key", "named"),
    [
        ("0.0.0.0", "", "needs a key"),
        ("::", " ", "needs a key"),
        ("192.0.2.1", "short", "at least 16"),
        ("gpu.example", KEY, "IP address"),
    ],
)
def test_another_address_is_refused_before_anything_is_bound(monkeypatch, tmp_path, capsys, host, key, named):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(KEY_VARIABLE, key)
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("It was about to listen."))
    assert main(["serve", "--model", str(tmp_path), "--host", host]) == 2
    assert named in capsys.readouterr().err


def test_a_port_in_use_and_a_missing_extra_are_named(server, folder, monkeypatch, capsys):
    command = ["serve", "--model", str(folder), "--port", str(server.port)]
    assert main(command) == 2
    assert "Choose another --port" in capsys.readouterr().err
    monkeypatch.setattr("packtrain.cli.serve.find_spec", lambda name: None)
    assert main(command) == 2
    assert "pip install 'packtrain[serve]'" in capsys.readouterr().err
