"""A server on loopback, in threads of the test's process."""

import time
from contextlib import contextmanager
from threading import Thread

from openai import DefaultHttpxClient, OpenAI

from packtrain.config.serving import ServeOptions
from packtrain.tools.serve.access import listen
from packtrain.tools.serve.server import Server

PATIENCE = 120


@contextmanager
def serving(policy, key=None, **options):
    """Yields the server, with OpenAI's `client` for it, and the `failures` that ended it."""

    def run():
        try:
            server.run()
        except Exception as error:
            server.failures.append(error)

    with listen("127.0.0.1", 0) as listener:
        server = Server(policy, ServeOptions(model="tiny", **options), listener, key)
        server.port, server.failures = listener.getsockname()[1], []
        thread = Thread(target=run, daemon=True)
        thread.start()
        try:
            with client_of(server.url, key or "unused") as server.client:
                yield server
        finally:
            server.worker.stop()
            thread.join(PATIENCE)
    assert not thread.is_alive()


def client_of(url, key="unused"):
    direct = DefaultHttpxClient(trust_env=False)  # never through a proxy
    return OpenAI(base_url=url, api_key=key, max_retries=0, timeout=PATIENCE, http_client=direct)


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
