"""A worker's task: one model's engine, fed with requests as they come."""

import contextlib
import queue
import threading
import time
from collections.abc import Iterator
from multiprocessing.connection import Listener
from typing import NamedTuple

from evalkit.core import scheduler
from evalkit.core.messages import Message
from evalkit.runtimes.engine import Engine, EngineJob, EngineSettings
from evalkit.runtimes.runtime import Build

DEFAULT_MAX_TOKENS = 256
_HEARTBEAT_S = 5.0  # a worker that is silent for long is taken to have hung


class Ask(NamedTuple):
    number: int
    messages: list[Message] | None  # None withdraws the request of that number
    max_tokens: int | None = None


class ChatReply(NamedTuple):
    text: str
    prompt_tokens: int
    completion_tokens: int


class Refusal(NamedTuple):
    status: int
    cause: str


class News(NamedTuple):
    outcomes: dict[int, ChatReply | Refusal]
    running: int
    waiting: int


def answer(
    build: Build, settings: EngineSettings, thread_counts: tuple[int, int], address: str
) -> Iterator[News]:
    """Requests come through the socket at `address`, which is open by the first yield."""
    model = build.load(thread_counts[1])
    model.set_threads(*thread_counts)
    engine = model.engine(settings)
    engine.complete([EngineJob(engine.tokenize("the"), 2)])  # so that no client pays for the warm-up
    loop = _Loop(engine)
    threading.Thread(target=loop.listen, args=[Listener(address)], daemon=True).start()
    yield from loop.run()


class _Loop:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.inbox: queue.SimpleQueue[Ask | None] = queue.SimpleQueue()
        self.open = True
        self.waiting: dict[int, EngineJob] = {}
        self.seated: dict[int, EngineJob] = {}
        self.outcomes: dict[int, ChatReply | Refusal] = {}

    def listen(self, listener: Listener) -> None:
        """In a thread, so that the server never blocks on a socket that fills during a long step."""
        with listener.accept() as connection, contextlib.suppress(EOFError, OSError):
            while True:
                self.inbox.put(connection.recv())
        self.inbox.put(None)

    def run(self) -> Iterator[News]:
        told: tuple[int, int] | None = None
        told_at = 0.0
        while self.open:
            load = len(self.engine.running), len(self.waiting)
            if self.outcomes or load != told or time.monotonic() - told_at >= _HEARTBEAT_S:
                yield News(self.outcomes, *load)
                self.outcomes, told, told_at = {}, load, time.monotonic()
            if self.seated or self.waiting:
                self.take_arrivals(0)
            else:
                self.wait_for_batch()
            if self.seated:
                self.step()

    def wait_for_batch(self) -> None:
        self.take_arrivals(_HEARTBEAT_S)
        settings, oldest_s = self.engine.settings, time.monotonic()
        while self.seated and self.open:
            now_s = time.monotonic()
            start_s = scheduler.batch_start_s(
                now_s, oldest_s, len(self.seated), settings.slots, settings.batch_wait_s
            )
            if start_s <= now_s:
                return
            self.take_arrivals(start_s - now_s)

    def take_arrivals(self, wait_s: float) -> None:
        with contextlib.suppress(queue.Empty):
            while ask := self.inbox.get(timeout=wait_s):
                wait_s = 0
                if ask.messages is None:
                    self.withdraw(ask.number)
                elif isinstance(job := self.job_for(ask.messages, ask.max_tokens), EngineJob):
                    self.waiting[ask.number] = job
                else:
                    self.outcomes[ask.number] = job
            self.open = False
        for number, job in list(self.waiting.items()):
            if not self.engine.seat(job, number):
                break
            self.seated[number] = self.waiting.pop(number)

    def job_for(self, messages: list[Message], max_tokens: int | None) -> EngineJob | Refusal:
        try:
            prompt = self.engine.tokenize(messages)
        except Exception as error:  # a template may raise anything, as some do at a system message
            return Refusal(400, f"The model's chat template refused the request: {error}")
        context = self.engine.settings.context
        if len(prompt) + (max_tokens or 1) > context:
            sizes = f"The prompt's {len(prompt):,} tokens and {max_tokens or 1:,} for the answer"
            return Refusal(413, f"{sizes} exceed the context of {context:,} tokens.")
        return EngineJob(prompt, max_tokens or min(DEFAULT_MAX_TOKENS, context - len(prompt)), stop=())

    def withdraw(self, number: int) -> None:
        self.waiting.pop(number, None)
        if job := self.seated.pop(number, None):
            self.engine.evict(next(slot for slot, held in self.engine.running.items() if held is job))

    def step(self) -> None:
        assert self.engine.tokenizer is not None
        for number, job in self.engine.step()[1]:
            del self.seated[number]
            text = job.answer(self.engine.tokenizer).strip()
            self.outcomes[number] = ChatReply(text, len(job.prompt), len(job.output))
