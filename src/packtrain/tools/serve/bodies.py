"""The requests' bodies. A parameter that the sampler cannot honour may have only the value that changes nothing."""

import re
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, WrapValidator, model_validator
from pydantic_core import from_json

from packtrain.config.base import listed, one_message
from packtrain.config.sampling import RequestOptions, SamplingOptions
from packtrain.data.formats.documents import Chat, ImageAccess
from packtrain.data.prompts import Prompt, prompt_of, text_prompt_of
from packtrain.data.sources import read_document
from packtrain.data.templates.template import CALL, QUESTION, TOOL
from packtrain.data.templates.variables import check_variables
from packtrain.data.tokenize.encoding import Encoder
from packtrain.errors import UsageError, quoted
from packtrain.tools.serve.errors import ApiError

MOST_BODY_BYTES = 4 << 20
MOST_BYTES_WITH_IMAGES = 32 << 20
MOST_IMAGES = 32
MOST_NESTING = 32
MOST_CHOICES = 128
MOST_STOPS, LONGEST_STOP = 16, 256


def _only(*values: object, since: str) -> BeforeValidator:
    def check(value: object) -> object:
        if value not in values:
            raise ValueError(f"the server {since}; leave it out")
        return value

    return BeforeValidator(check)


_UNCONSTRAINED = "has no constrained decoding"
_NO_PENALTY = _only(0, since="has no penalties")
_NO_ALTERNATIVES = _only(0, since="has only the sampled token's log-probability, which 0 gives")
# A request is read as a row of data is, and its sender can do none of this.
_ADVICE_FOR_FILES = re.compile(
    r", and could change what is learnt|, or add --columns .* to ignore it| Correct or remove that row\."
    r"|, or resize the model's embeddings to fit it"
)
_IMAGE_URL = re.compile(rb'url"\s*:\s*"data:')
_Stop = Annotated[str, Field(min_length=1, max_length=LONGEST_STOP)]


class _Sampling(RequestOptions):
    keeps_stop_text = False


class _Object(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, values: Any) -> Any:
        return {key: each for key, each in values.items() if each is not None} if isinstance(values, dict) else values


class _StreamOptions(_Object):
    include_usage: bool = False
    include_obfuscation: Annotated[bool, _only(False, since="does not pad its chunks")] = False


class Body(_Object):
    model: str
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    max_tokens: int | None = Field(None, ge=1)
    seed: int | None = None
    return_token_ids: bool = False
    user: str | None = None  # a label, which changes no reply
    # `SamplingOptions` has the defaults and the ranges of these.
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = Field(None, lt=2**31)
    min_p: float | None = None
    stop: Annotated[list[_Stop], BeforeValidator(listed), Field(max_length=MOST_STOPS)] = []
    stop_token_ids: list[int] = Field([], max_length=MOST_STOPS)
    ignore_eos: bool = False

    frequency_penalty: Annotated[float, _NO_PENALTY] = 0
    presence_penalty: Annotated[float, _NO_PENALTY] = 0
    repetition_penalty: Annotated[float, _only(1, since="has no penalties")] = 1
    logit_bias: Annotated[Any, _only({}, since="cannot bias logits")] = None

    @classmethod
    def read(cls, raw: bytes) -> Self:
        try:
            values = from_json(raw, allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(400, f"The body is not JSON: {error}.") from None
        if _is_too_deep(values):
            raise ApiError(400, f"The body is nested more than {MOST_NESTING} levels deep.")
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise _refusal(error) from None

    def sampling(self, usual_tokens: int) -> RequestOptions:
        values = {key: value for key, value in self if key in SamplingOptions.model_fields}
        values |= {"max_new_tokens": self.max_tokens or usual_tokens, "num_generations": self.n}
        try:
            return _Sampling.model_validate(values)
        except ValidationError as error:
            raise _refusal(error) from None

    def prompt_for(self, encoder: Encoder) -> Prompt:
        with refusing():
            return self.encoded(encoder)

    def has_images(self) -> bool:
        """Opens none of them."""
        return False

    @property
    @abstractmethod
    def wants_logprobs(self) -> bool: ...

    @abstractmethod
    def encoded(self, encoder: Encoder) -> Prompt: ...


class _Message(BaseModel):
    """Its other fields are checked as a data file's are."""

    model_config = ConfigDict(extra="allow")
    role: Literal["system", "developer", "user", "assistant", "tool"]


class _Function(_Object):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: Annotated[bool, _only(False, since=_UNCONSTRAINED)] = False


class _Tool(_Object):
    type: Literal["function"]
    function: _Function


def _as_written(value: object, check: Any) -> object:
    """Templates write a tool as JSON, so the order of its keys is part of the prompt."""
    check(value)
    return value


class ChatBody(Body):
    messages: list[_Message] = Field(min_length=1)
    tools: Annotated[list[_Tool], WrapValidator(_as_written)] = []
    chat_template_kwargs: dict[str, Any] = {}
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    reasoning_effort: str | None = None  # a variable of the template
    # Labels, like `user`.
    metadata: dict[str, str] = {}
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None

    top_logprobs: Annotated[int, _NO_ALTERNATIVES] = 0
    tool_choice: Annotated[str, _only("auto", "none", since=_UNCONSTRAINED)] = "auto"
    parallel_tool_calls: Annotated[bool, _only(True, since=_UNCONSTRAINED)] = True
    response_format: Annotated[Any, _only({"type": "text"}, since=_UNCONSTRAINED)] = None
    modalities: Annotated[Any, _only(["text"], since="writes only text")] = None
    service_tier: Annotated[str, _only("auto", "default", since="has one tier")] = "auto"
    store: Annotated[bool, _only(False, since="stores nothing")] = False

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.messages[-1].role == "assistant":  # a row's last answer would be left out
            raise ValueError("the last of the messages is the assistant's; end with a user's or a tool's")
        if self.tools and self.tool_choice == "none":
            raise ValueError(f"the server {_UNCONSTRAINED} for a tool_choice of none; leave out the tools")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ValueError("max_tokens and max_completion_tokens differ; give one of them")
        self.max_tokens = self.max_tokens or self.max_completion_tokens
        return self

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs

    def has_images(self) -> bool:
        row = {"messages": [dict(each) for each in self.messages]}
        with refusing():
            sides = read_document(row, "The request", prompts=True, images=ImageAccess()).sides
        count = sum(len(side.images) for side in sides if isinstance(side, Chat))
        if count > MOST_IMAGES:
            raise ApiError(400, f"The request has {count} images, and the limit is {MOST_IMAGES}.", param="messages")
        return count > 0

    def encoded(self, encoder: Encoder) -> Prompt:
        messages = [dict(each) for each in self.messages]
        effort = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        variables = effort | self.chat_template_kwargs
        check_variables(variables, encoder.tokenizer, "The request")
        row = {"messages": messages, "tools": self.tools, "chat_template_kwargs": variables}
        prompt = prompt_of({key: value for key, value in row.items() if value}, "The request", encoder)
        if prompt.tools and not _writes_tools(encoder):
            raise UsageError("The chat template ignores tools. Leave them out, or serve with another --chat-template.")
        return prompt


def _writes_tools(encoder: Encoder) -> bool:
    chat = encoder.chats.whole(Chat((QUESTION,), (TOOL,)), "The request")
    return CALL.calls[0].name in chat.text


def _unbatched(value: object) -> object:
    is_batch_of_one = isinstance(value, list) and len(value) == 1 and isinstance(value[0], str | list)
    return value[0] if isinstance(value, list) and is_batch_of_one else value


class TextBody(Body):
    prompt: Annotated[
        str | list[Annotated[int, Field(ge=0, lt=2**31)]],
        BeforeValidator(_unbatched),
        WrapValidator(one_message("give one text or one list of token ids, and a request for each further prompt")),
    ]
    logprobs: Annotated[int | None, _NO_ALTERNATIVES] = None

    echo: Annotated[bool, _only(False, since="does not repeat or score the prompt")] = False
    best_of: Annotated[int, _only(1, since="returns all that it samples")] = 1
    suffix: Annotated[str, _only("", since="cannot fill in the middle")] = ""

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs is not None

    def encoded(self, encoder: Encoder) -> Prompt:
        if isinstance(self.prompt, str):
            return text_prompt_of(self.prompt, "The request", encoder)
        return prompt_of(self.prompt, "The request", encoder)


@contextmanager
def refusing() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise ApiError(400, _ADVICE_FOR_FILES.sub("", str(error))) from None


def bytes_of_images(raw: bytes) -> int:
    """Of the data URLs in a body, before it is parsed. Those after the first `MOST_IMAGES` count as text."""
    starts = (found.end() for found in islice(_IMAGE_URL.finditer(raw), MOST_IMAGES))
    return sum(max(raw.find(b'"', start) - start, 0) for start in starts)


def _is_too_deep(value: object) -> bool:
    level = [value]
    for _ in range(MOST_NESTING):
        containers = (
            each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list)
        )
        level = [inner for each in containers for inner in each if isinstance(inner, dict | list)]
    return bool(level)


def _refusal(error: ValidationError) -> ApiError:
    problem = error.errors()[0]
    param = ".".join(map(str, problem["loc"]))[:200]
    reason = problem["msg"].removeprefix("Value error, ").removeprefix("--")
    reason = reason[0].lower() + reason[1:]
    if not param:
        return ApiError(400, f"The request is not valid: {reason}.")
    if problem["type"] == "extra_forbidden":
        return ApiError(
            400, f"The server has no parameter {param}. Leave it out.", param=param, code="unknown_parameter"
        )
    if problem["type"] == "missing":
        return ApiError(400, f"{param} is required.", param=param)
    return ApiError(400, f"{param} cannot be {quoted(problem['input'])}: {reason}.", param=param)
