"""The server's side of one model's worker."""

import asyncio
import contextlib
import itertools
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from multiprocessing.connection import Client
from typing import Self

from evalkit.core.errors import StageError
from evalkit.core.messages import Message
from evalkit.runtimes import worker
from evalkit.workflows.serve.choice import Chosen
from evalkit.workflows.serve.loop import Ask, ChatReply, News, Refusal

QUEUE_PER_SLOT = 16


class Replica:
    """Entering it loads the model. The worker ends when it is left, or when this process dies."""

    def __init__(self, chosen: Chosen, on_failure: Callable[[], None]) -> None:
        self.chosen, self._on_failure = chosen, on_failure
        self.failure: str | None = None
        self.running = self.waiting = 0  # as the engine last told
        self._pending: dict[int, Future[ChatReply | Refusal]] = {}
        self._numbers = itertools.count()

    def __enter__(self) -> Self:
        chosen = self.chosen
        with tempfile.TemporaryDirectory() as private:
            news = worker.stream(
                "evalkit.workflows.serve.loop:answer",
                threads=max(chosen.threads),
                build=chosen.build,
                settings=chosen.engine,
                thread_counts=chosen.threads,
                address=f"{private}/asks",
            )
            next(news)
            self._asks = Client(f"{private}/asks")
        threading.Thread(target=self._follow, args=[news], daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._asks.close()

    def _follow(self, news: Iterator[News]) -> None:
        try:
            for outcomes, self.running, self.waiting in news:
                for number, outcome in outcomes.items():
                    self._settle(number, outcome)
        except StageError as error:
            self.failure = str(error)
            for number in list(self._pending):
                self._settle(number, self._gone())
            self._on_failure()

    def _gone(self) -> Refusal:
        return Refusal(503, f"The worker of '{self.chosen.name}' has ended.")

    def _settle(self, number: int, outcome: ChatReply | Refusal) -> None:
        with contextlib.suppress(KeyError, InvalidStateError):  # its client has left
            self._pending[number].set_result(outcome)

    def _send(self, ask: Ask) -> None:
        with contextlib.suppress(OSError):  # the worker has ended, which `_follow` deals with
            self._asks.send(ask)

    async def ask(self, messages: list[Message], max_tokens: int | None) -> ChatReply | Refusal:
        """Cancelling it takes the request out of the queue, or out of its slot."""
        slots = self.chosen.engine.slots
        if len(self._pending) >= slots * (1 + QUEUE_PER_SLOT):
            return Refusal(429, f"The queue is full: {slots * QUEUE_PER_SLOT} requests are waiting.")
        number = next(self._numbers)
        outcome = self._pending[number] = Future()
        try:
            if self.failure:
                return self._gone()
            self._send(Ask(number, messages, max_tokens))
            return await asyncio.wrap_future(outcome)
        except asyncio.CancelledError:
            self._send(Ask(number, None))
            raise
        finally:
            del self._pending[number]
