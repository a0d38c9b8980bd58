"""The HTTP routes, on Starlette."""

import asyncio
import hmac
import json
import time
from collections.abc import AsyncIterator, Iterable
from functools import partial

from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from finetune_engine.contract.errors import summarise
from finetune_engine.infer.server.completions import Completions
from finetune_engine.infer.server.encoder_completions import EncoderCompletions
from finetune_engine.infer.server.protocol import ApiError, ChatBody, CompletionBody
from finetune_engine.infer.server.scheduler import CompletionJob, Scheduler

MAX_BODY_BYTES = 4 * 2**20
MAX_OPEN_REQUESTS = 256
"""This many requests may be generating or waiting at once."""
_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")


class Routes:
    def __init__(
        self, completions: Completions | EncoderCompletions, scheduler: Scheduler | None, host: str, api_key: str | None
    ) -> None:
        self._completions = completions
        self._scheduler = scheduler
        self._host = host
        self._api_key = api_key
        name = completions.model_name
        self._model_card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "finetune-tui"}
        self._watchers: set[asyncio.Task[None]] = set()
        self.open_requests = 0

    def app(self) -> Starlette:
        return Starlette(
            routes=[
                Route("/v1/models", self._models),
                Route("/v1/models/{name:path}", self._model),
                Route("/v1/chat/completions", partial(self._generate, ChatBody), methods=["POST"]),
                Route("/v1/completions", partial(self._generate, CompletionBody), methods=["POST"]),
            ],
            exception_handlers=dict.fromkeys((ApiError, HTTPException, ClientDisconnect, Exception), _error_response),
        )

    async def _models(self, request: Request) -> Response:
        self._authorise(request)
        return JSONResponse({"object": "list", "data": [self._model_card]})

    async def _model(self, request: Request) -> Response:
        self._authorise(request)
        if request.path_params["name"] != self._completions.model_name:
            raise ApiError(404, "There is no such model. /v1/models names the one that is served.", "model_not_found")
        return JSONResponse(self._model_card)

    async def _generate(self, body_type: type[ChatBody | CompletionBody], request: Request) -> Response:
        self._authorise(request)
        body = await _read_body(request, body_type)
        if self.open_requests >= MAX_OPEN_REQUESTS:
            raise ApiError(429, f"{MAX_OPEN_REQUESTS} requests are open already. Try again shortly.", "queue_full")
        self.open_requests += 1
        try:
            job = CompletionJob(await run_in_threadpool(self._completions.prepare, body))
        except BaseException:
            self.open_requests -= 1
            raise
        watcher = asyncio.create_task(self._close_after_disconnect(request, job))
        self._watchers.add(watcher)  # The event loop keeps only a weak reference to a task.
        watcher.add_done_callback(self._watchers.discard)
        if self._scheduler:
            self._scheduler.submit(job)
        if body.stream:
            events = _server_sent_events(job, bool(body.stream_options and body.stream_options.include_usage))
            return StreamingResponse(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        async for _ in job.text():
            pass
        return JSONResponse(job.completion.whole())

    async def _close_after_disconnect(self, request: Request, job: CompletionJob) -> None:
        """Free the request's place. ASGI reports a disconnect when the client leaves, or once the response is sent."""
        try:
            while (await request.receive())["type"] != "http.disconnect":
                pass
        finally:
            job.end()
            self.open_requests -= 1

    def _authorise(self, request: Request) -> None:
        if self._api_key:
            given = request.headers.get("authorization", "").partition(" ")[2]
            if not hmac.compare_digest(given.encode(), self._api_key.encode()):
                raise ApiError(401, "The API key is missing or wrong. Send it as a Bearer token.", "invalid_api_key")
        elif request.url.hostname not in (self._host, *_LOOPBACK_NAMES):
            # A web page could otherwise reach the server, through a name of its own that resolves to 127.0.0.1.
            raise ApiError(403, "Requests under another host name need a key. Start the server with --api-key.")
        elif request.headers.get("origin") not in (None, f"{request.url.scheme}://{request.url.netloc}"):
            # A browser sends a page's plain POST to any address, without first asking the server.
            raise ApiError(403, "Requests from a web page need a key. Start the server with --api-key.")


async def _read_body(request: Request, body_type: type[ChatBody | CompletionBody]) -> ChatBody | CompletionBody:
    too_large = ApiError(413, f"The body is over {MAX_BODY_BYTES // 2**20} MiB. Send less.", "request_too_large")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    content = bytearray()
    async for chunk in request.stream():
        content += chunk
        if len(content) > MAX_BODY_BYTES:
            raise too_large
    try:
        return body_type.model_validate_json(content)
    except ValidationError as error:
        first = error.errors()[0]
        field = str(first["loc"][0]) if first["loc"] else None
        raise ApiError(400, f"{field or 'The body'}: {first['msg']}.", param=field) from None


async def _server_sent_events(job: CompletionJob, include_usage: bool) -> AsyncIterator[str]:
    completion = job.completion
    yield _as_events(completion.first_chunks())
    try:
        async for text in job.text():
            yield _as_events(completion.text_chunks(text))
    except ApiError as error:  # The status has been sent, so the error becomes the last event.
        yield _as_events([error.body])
    else:
        yield _as_events(completion.last_chunks(include_usage)) + "data: [DONE]\n\n"


def _as_events(documents: Iterable[object]) -> str:
    return "".join(f"data: {json.dumps(document)}\n\n" for document in documents)


def _error_response(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(
            error.status_code, f"{error.detail}. See /v1/models, /v1/chat/completions and /v1/completions."
        )
    elif not isinstance(error, ApiError):
        error = ApiError(500, summarise(error))
    return JSONResponse(error.body, error.status)
