"""Runs the server. The calling thread samples, so it gets Ctrl-C and keeps its GPU; uvicorn has a thread of its own."""

import logging
import socket
from contextlib import ExitStack
from threading import Thread

import uvicorn

from packtrain.config.engine import EngineOptions
from packtrain.config.parsing import narrowed
from packtrain.config.serving import ServeOptions
from packtrain.console.terminal import emit
from packtrain.engine.policy import Policy
from packtrain.engine.shared_weights.attached import attach
from packtrain.tools.serve.app import App
from packtrain.tools.serve.worker import Worker

logger = logging.getLogger(__name__)

_SECONDS_TO_CLOSE = 2


def serve(options: ServeOptions, listener: socket.socket, key: str | None) -> None:
    engine_options = narrowed(options, EngineOptions)
    with ExitStack() as stack:
        if options.attach is None:
            policy = Policy(options.model, engine_options)
        else:
            policy = stack.enter_context(attach(options.attach, parsed=engine_options))
        policy.pretrained.require("serve", "causal", "seq2seq")
        server = Server(policy, options, listener, key)
        logger.info("Serving the model %r%s. Ctrl-C stops it.", options.name, " to those with the key" * bool(key))
        emit(server.url)
        server.run()


class Server:
    def __init__(self, policy: Policy, options: ServeOptions, listener: socket.socket, key: str | None) -> None:
        self.worker = Worker(policy, options)
        self.app = App(self.worker, options, key)
        self._listener = listener
        host, port = listener.getsockname()[:2]
        self.url = f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"
        config = uvicorn.Config(
            self.app,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_graceful_shutdown=_SECONDS_TO_CLOSE,
        )
        self._http = uvicorn.Server(config)

    def run(self) -> None:
        """Returns after `worker.stop()`."""
        thread = Thread(target=self._run_http, name="packtrain-http", daemon=True)
        thread.start()
        try:
            self.worker.run()
        finally:
            self._http.should_exit = True
            thread.join()

    def _run_http(self) -> None:
        try:
            self._http.run([self._listener])
        finally:
            self.worker.stop()
