"""What every in-process language model does in the same way: choices and answers, from text."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from evalkit.core.errors import StageError
from evalkit.runtimes.build import Build
from evalkit.runtimes.engine import Engine, EngineSettings, Job, Stepper
from evalkit.runtimes.packing import Candidate, Pack, packs
from evalkit.runtimes.protocols import Answer, Encoded, Floats, Logits, Prompt, Question
from evalkit.runtimes.tokens import Tokenizer, keep_end, prompt_tokens

ANSWERS_AT_ONCE = 8


def log_sum_exp(logits: Floats) -> float:
    peak = logits.max()
    return float(peak + np.log(np.exp(logits - peak).sum()))


class LanguageModel(ABC):
    build: Build
    tokenizer: Tokenizer

    @abstractmethod
    def logits(self, tokens: Sequence[int], first: int, hidden: bool = False) -> Iterator[Logits]: ...

    @abstractmethod
    def pack_logits(self, pack: Pack) -> Iterator[tuple[int, Floats]]:
        """The logits at each node that has targets."""

    @abstractmethod
    def stepper(self, settings: EngineSettings) -> Stepper: ...

    @abstractmethod
    def set_threads(self, prefill: int, decode: int) -> None: ...

    @abstractmethod
    def facts(self) -> dict[str, Any]:
        """Where the layers really are, and what the runtime was built with."""

    def tokenize(self, prompt: Prompt) -> list[int]:
        return prompt_tokens(self.tokenizer, prompt)

    def engine(self, settings: EngineSettings) -> Engine:
        return Engine(self.stepper(settings), settings, self.tokenize, self.tokenizer)

    def score_choices(self, questions: Sequence[Question]) -> list[Encoded]:
        split = [self._candidates(question) for question in questions]
        totals: list[float] = []
        for pack in packs(candidate for candidates, _ in split for candidate in candidates):
            sums = [0.0] * len(pack.paths)
            for node, logits in self.pack_logits(pack):
                normalizer = log_sum_exp(logits)
                for sequence, token in pack.targets[node]:
                    sums[sequence] += float(logits[token]) - normalizer
            totals += sums
        scores = iter(totals)
        return [
            Encoded(np.fromiter(scores, np.float32, len(candidates)), np.full(len(candidates), truncated))
            for candidates, truncated in split
        ]

    def _candidates(self, question: Question) -> tuple[list[Candidate], bool]:
        """All are scored from the same point: the last one before which no token spans a join."""
        wholes = [prompt_tokens(self.tokenizer, question.prompt, text) for text in question.continuations]
        shared = os.path.commonprefix([self.tokenize(question.prompt), *wholes])  # noqa: RUF071 (tokens, not paths)
        first = min(len(shared), min(map(len, wholes)) - 1)
        if first < 1:  # nothing to predict the first token from
            wholes, first = [[self.tokenizer.eos, *whole] for whole in wholes], 1
        drop = max(0, max(map(len, wholes)) - 1 - self.build.context)
        if drop >= first:
            raise StageError(f"A choice is longer than the model's context of {self.build.context} tokens.")
        return [Candidate(keep_end(self.tokenizer, whole, drop), first - drop) for whole in wholes], drop > 0

    def generate(self, prompts: Sequence[Prompt], max_tokens: int, stop: Sequence[str]) -> list[Answer]:
        context = self.build.context
        wholes = [self.tokenize(prompt) for prompt in prompts]
        room = context - min(max_tokens, context // 2)
        kept = [keep_end(self.tokenizer, whole, len(whole) - room) for whole in wholes]
        jobs = [Job(tokens, min(max_tokens, context - len(tokens)), stop) for tokens in kept]
        longest = max(len(job.prompt) + job.max_tokens for job in jobs)
        self.engine(EngineSettings(min(ANSWERS_AT_ONCE, len(jobs)), longest)).complete(jobs)
        answers = []
        for job, whole in zip(jobs, wholes, strict=True):
            text = job.answer(self.tokenizer)
            for mark in stop:
                text = text.partition(mark)[0]
            counts = len(job.prompt), len(job.output)
            answers.append(Answer(text.strip(), *counts, not job.ended, len(job.prompt) < len(whole)))
        return answers
