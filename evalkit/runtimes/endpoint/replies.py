"""What a server says, read into the few facts that scoring and timing need."""

import json
import re
import time
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import aiohttp

Json = dict[str, Any]

# As worded by llama-server, llama_cpp.server, vLLM, Ollama and OpenAI.
_TOO_LONG = re.compile(
    r"context[ _](length|window|size)|maximum model length|(prompt|input) is too long", re.I
)
_BROKEN_OFF = ("error", "abort")  # values of `finish_reason`


class Failure(NamedTuple):
    """A value and not an exception, because the HTTP library's own exceptions hold the key."""

    kind: Literal["too_long", "refused", "denied", "transient", "malformed", "capped"]
    message: str
    retry_after_s: float = 0.0


class TokenCounts(NamedTuple):
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int = 0
    reasoning_tokens: int = 0


@dataclass
class Reply:
    """Times are readings of `time.perf_counter`."""

    body: Json  # empty for a stream
    usage: TokenCounts
    ended: float
    first_text: float | None = None
    text_chunks: int = 0
    characters: int = 0
    showed_reasoning: bool = False
    finish_reason: str | None = None
    content: list[str] = field(default_factory=list)  # the chunks of a stream, but for its reasoning fields


def failure_of(status: int, content: object) -> Failure:
    if status in (401, 403):  # the server's words are left out: they often quote a part of the key
        return Failure("denied", f"HTTP {status}: access was denied. Check the key that 'api_key_env' names.")
    if 300 <= status < 400:
        return Failure(
            "denied", f"HTTP {status}: redirects are not followed. Give 'endpoint' the final address."
        )
    words = _error_words(content)
    message = f"HTTP {status}: {words}"
    if status == 413 or "too large to process" in words or (status in (400, 422) and _TOO_LONG.search(words)):
        return Failure("too_long", message)
    if status in (408, 429) or (status >= 500 and status != 501):
        return Failure("transient", message)
    return Failure("refused" if status in (400, 422) else "denied", message)


def _error_words(content: object) -> str:
    if isinstance(content, dict):
        for name in ("error", "message", "detail"):
            if content.get(name):
                return _error_words(content[name])
    return str(content)


def _late_failure(event: Json) -> Failure:
    """An error that came after HTTP 200, in the body."""
    code = event["error"].get("code") if isinstance(event["error"], dict) else None
    return failure_of(code if isinstance(code, int) and code >= 400 else 500, event)


def _usage(event: Json) -> TokenCounts:
    usage = event.get("usage") or {}
    return TokenCounts(
        usage.get("prompt_tokens") or None,  # no prompt is empty, so 0 stands for "not counted"
        usage.get("completion_tokens") if usage.get("prompt_tokens") else None,
        (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0,
        (usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0,
    )


async def read_whole(response: aiohttp.ClientResponse) -> Reply | Failure:
    content = await response.read()
    ended = time.perf_counter()
    body = json.loads(content)
    if body.get("error"):
        return _late_failure(body)
    if any(choice.get("finish_reason") in _BROKEN_OFF for choice in body.get("choices") or ()):
        return Failure("transient", "the server broke off its answer")
    return Reply(body, _usage(body), ended)


async def read_stream(response: aiohttp.ClientResponse) -> Reply | Failure:
    """Only a `finish_reason` ends a stream well: a server that drops a request may still send [DONE]."""
    if response.content_type == "application/json":
        whole = await read_whole(response)
        return whole if isinstance(whole, Failure) else Failure("malformed", "the server does not stream")
    reply = Reply({}, TokenCounts(), ended=0.0)
    async for line in response.content:
        if not line.startswith(b"data:") or (data := line[5:].strip()) in (b"", b"[DONE]"):
            continue
        now = time.perf_counter()
        event = json.loads(data)
        if event.get("error"):
            return _late_failure(event)
        if event.get("usage"):
            reply.usage = _usage(event)
        for choice in event.get("choices") or ():
            delta = choice.get("delta") or {}
            reasoning = delta.get("reasoning_content") or delta.get("reasoning")
            if text := reasoning or delta.get("content") or choice.get("text"):
                reply.first_text = reply.first_text or now
                reply.text_chunks += 1
                reply.characters += len(text)
                reply.showed_reasoning |= bool(reasoning)
                reply.content.append(delta.get("content") or choice.get("text") or "")
            if choice.get("finish_reason") and not reply.finish_reason:
                reply.finish_reason, reply.ended = choice["finish_reason"], now
    if reply.finish_reason in (None, *_BROKEN_OFF):
        return Failure("transient", "the stream ended before the answer did")
    return reply
