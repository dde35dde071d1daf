"""The HTTP side: routes, limits, server-sent events, and noticing that a client has left."""

import asyncio
import json
import time
from functools import partial
from typing import Any

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from packtrain.config.serving import ServeOptions
from packtrain.errors import quoted
from packtrain.tools.serve.access import check_access
from packtrain.tools.serve.bodies import (
    MOST_BODY_BYTES,
    MOST_BYTES_WITH_IMAGES,
    Body,
    ChatBody,
    TextBody,
    bytes_of_images,
)
from packtrain.tools.serve.errors import ApiError
from packtrain.tools.serve.images import ImagePrompts
from packtrain.tools.serve.responses import Responder, Speller
from packtrain.tools.serve.worker import Job, Started, Worker
from packtrain.wording import counted

_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class App:
    def __init__(self, worker: Worker, options: ServeOptions, key: str | None) -> None:
        self._worker = worker
        self._options = options
        self._key = key
        self._speller = Speller(worker.policy.encoder, continues=worker.policy.pretrained.kind == "causal")
        self._model = {"id": options.name, "object": "model", "created": int(time.time()), "owned_by": "packtrain"}
        self._model["max_model_len"] = worker.policy.encoder.max_length
        self._images = ImagePrompts(worker.policy.encoder) if worker.policy.encoder.images else None
        self.queued = 0  # completions that clients wait for
        routes = [
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._one_model),
            Route("/v1/chat/completions", partial(self._complete, ChatBody), methods=["POST"]),
            Route("/v1/completions", partial(self._complete, TextBody), methods=["POST"]),
        ]
        handlers = dict.fromkeys((ApiError, HTTPException, ClientDisconnect, Exception), _explain)
        self._routes = Starlette(routes=routes, exception_handlers=handlers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            check_access(Headers(scope=scope), self._key)
        except ApiError as error:
            await _response_for(error)(scope, receive, send)
        else:
            await self._routes(scope, receive, send)

    async def _models(self, request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [self._model]})

    async def _one_model(self, request: Request) -> Response:
        self._check_model(request.path_params["name"])
        return JSONResponse(self._model)

    def _check_model(self, name: str) -> None:
        if name != self._options.name:
            message = f"The server has no model {quoted(name)}. Ask for {self._options.name!r}."
            raise ApiError(404, message, param="model", code="model_not_found")

    async def _complete(self, kind: type[Body], request: Request) -> Any:
        """Returns an ASGI app in place of a response, so that one `finally` ends the job however the exchange ends."""
        body = kind.read(await _json_bytes(request, takes_images=kind is ChatBody and self._images is not None))
        self._check_model(body.model)
        return partial(self._exchange, Job(body, body.sampling(self._options.max_new_tokens)))

    async def _exchange(self, job: Job, scope: Scope, receive: Receive, send: Send) -> None:
        count, most = job.body.n, self._options.max_queue
        if count > most:
            raise ApiError(400, f"n cannot be more than the server's --max-queue of {most}.", param="n")
        if self.queued + count > most:
            raise ApiError(429, f"The queue is full, at {counted(most, 'completion')} (--max-queue). Try again later.")
        self.queued += count
        answering = asyncio.create_task(self._answer(job, scope, receive, send))
        leaving = asyncio.create_task(_until_disconnect(receive))
        try:
            await asyncio.wait((answering, leaving), return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            answering.cancel()
            leaving.cancel()
            self._worker.cancel(job)
            job.until_prefilled.close()
            self.queued -= count

    async def _answer(self, job: Job, scope: Scope, receive: Receive, send: Send) -> None:
        # Tokenising megabytes takes seconds, for which neither the sampler nor the event loop may stand still.
        if self._images is not None and await asyncio.to_thread(job.body.has_images):
            job.prompt = await self._images.prompt_for(job)
        else:
            job.prompt = await asyncio.to_thread(job.body.prompt_for, self._worker.policy.encoder)
        self._worker.submit(job)
        started = await job.events.get()
        if isinstance(started, ApiError):
            raise started
        assert isinstance(started, Started)
        responder = Responder(job, started, self._speller)
        if not job.body.stream:
            await JSONResponse(await responder.whole())(scope, receive, send)
            return

        async def send_event(data: str, *, is_last: bool = False) -> None:
            await send({"type": "http.response.body", "body": f"data: {data}\n\n".encode(), "more_body": not is_last})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            async for chunk in responder.chunks():
                await send_event(json.dumps(chunk))
        except ApiError as error:  # too late for a status
            await send_event(json.dumps(error.body))
        await send_event("[DONE]", is_last=True)


async def _json_bytes(request: Request, *, takes_images: bool) -> bytes:
    # A web page can post a form or plain text to any address, but JSON only where the server allows it.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "Send the body as JSON, with the header Content-Type: application/json.")
    most = MOST_BYTES_WITH_IMAGES if takes_images else MOST_BODY_BYTES
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > most:
            raise ApiError(413, f"The body is larger than the limit of {most >> 20} MiB.")
    raw = bytes(body)
    if len(raw) > MOST_BODY_BYTES and len(raw) - bytes_of_images(raw) > MOST_BODY_BYTES:
        raise ApiError(413, f"Without its images, the body is larger than the limit of {MOST_BODY_BYTES >> 20} MiB.")
    return raw


async def _until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        routes = "GET /v1/models, POST /v1/chat/completions and POST /v1/completions"
        error = ApiError(error.status_code, f"{error.detail}. The server has {routes}.")
    return _response_for(
        error if isinstance(error, ApiError) else ApiError(500, "The server failed. Its log says why.")
    )


def _response_for(error: ApiError) -> Response:
    return JSONResponse(error.body, error.status)
