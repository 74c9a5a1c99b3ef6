import asyncio
import time
from email.utils import formatdate

import numpy as np
import pytest

from evalkit.core.errors import StageError
from evalkit.runtimes.endpoint import connection
from evalkit.runtimes.protocols import ChoiceScorer, Completion, Embedder, Generator, Question, TextScorer
from tests.mock_server import logprob, vector

EXTENSIONS = [
    "repeat_penalty",
    "repetition_penalty",
    "cache_prompt",
    "cache_salt",
    "ignore_eos",
    "min_tokens",
]


def test_it_offers_every_protocol_that_the_api_allows(connect):
    assert all(isinstance(connect(), kind) for kind in (Generator, ChoiceScorer, TextScorer, Embedder))


@pytest.mark.parametrize("api", ["chat", "completions"])
def test_answers_are_greedy_of_natural_length_and_in_order(mock, connect, api):
    mock.behaviour.answers = {f"q{at}?": f"answer {at}" for at in range(9)}
    prompts = [[{"role": "user", "content": f"q{at}?"}] for at in range(9)]
    answers = connect(api=api, extra_body={"seed": 7}).generate(prompts, 20, [])
    assert answers == [Completion(f"answer {at}", 1, 2, cut_off=False) for at in range(9)]
    wanted = {"model": "mock", "temperature": 0, "repeat_penalty": 1.0, "cache_prompt": False, "seed": 7}
    assert mock.received[-1].items() >= wanted.items()


def test_an_answer_ends_at_the_first_stop_string_or_is_marked_as_cut_off(connect):
    endpoint = connect()
    assert endpoint.generate(["?"], 3, [" is", " answer"]) == [Completion("The", 1, 3, cut_off=False)]
    assert endpoint.generate(["?"], 3, []) == [Completion("The answer is", 1, 3, cut_off=True)]


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning", "content"])
def test_reasoning_is_not_graded(mock, connect, field):
    mock.behaviour.reasoning, mock.behaviour.reasoning_field = "It may be five.\nOr not.", field
    mock.behaviour.answer = "\n\nThe answer is four."
    endpoint = connect()
    assert endpoint.generate(["?"], 50, ["\n"])[0].output == "The answer is four."
    assert endpoint.generate(["?"], 3, []) == [Completion("", 1, 3, cut_off=True)]
    assert "max_tokens" in endpoint.notes[0]


def test_reasoning_that_the_template_opened_is_not_graded(mock, connect):
    mock.behaviour.answer = "Five?</think> Four."
    assert connect().generate(["?"], 50, [])[0].output == "Four."


def test_counts_stay_unknown_without_usage(mock, connect):
    mock.behaviour.usage = False
    assert connect().generate(["?"], 50, []) == [Completion("The answer is four.", None, None, cut_off=False)]


def test_a_server_that_refuses_unknown_fields_is_asked_about_them_once(mock, connect):
    mock.behaviour.refused_fields = [*EXTENSIONS, "max_tokens", "temperature"]
    endpoint = connect()
    endpoint.probe()
    mock.received.clear()
    assert endpoint.generate(["?"], 2, [])[0].output == "The answer"
    assert [set(body) for body in mock.received] == [{"model", "messages", "max_completion_tokens", "stream"}]
    assert "sampled" in endpoint.notes[0]


def test_a_refused_extra_body_is_an_error_and_is_not_dropped(mock, connect):
    mock.behaviour.refused_fields = ["top_k"]
    with pytest.raises(StageError, match="Extra inputs"):
        connect(extra_body={"top_k": 1}).generate(["?"], 2, [])


def test_timeouts_rate_limits_and_server_errors_are_retried(mock, connect):
    endpoint = connect(timeout="1s")
    endpoint.probe()
    mock.behaviour.statuses, mock.behaviour.stalls = [429, 503], 1
    assert endpoint.generate(["?"], 50, [])[0].output == "The answer is four."
    assert len(mock.received) == 1 + 4


@pytest.mark.parametrize(("status", "attempts"), [(500, 4), (404, 1)])
def test_retries_end_and_are_only_for_passing_faults(mock, connect, status, attempts):
    mock.behaviour.statuses = [status] * 20
    with pytest.raises(StageError, match=f"HTTP {status}"):
        connect().generate(["?"], 5, [])
    assert len(mock.received) == attempts


def test_an_answer_that_the_server_broke_off_is_not_graded(mock, connect):
    endpoint = connect()
    endpoint.probe()
    mock.behaviour.finish_reason = "abort"
    with pytest.raises(StageError, match=r"broke off.*4 attempts"):
        endpoint.generate(["?"], 50, [])


@pytest.mark.parametrize("header", ["86400", formatdate(time.time() + 86400, usegmt=True)], ids=["s", "date"])
def test_retry_after_is_obeyed_up_to_a_bound(mock, connect, monkeypatch, header):
    monkeypatch.setattr(connection, "LONGEST_WAIT_S", 0.2)
    mock.behaviour.statuses, mock.behaviour.retry_after = [429], header
    start = time.perf_counter()
    connect().probe()
    assert time.perf_counter() - start >= 0.2


def test_an_overlong_prompt_loses_its_start_and_is_marked(mock, connect):
    mock.behaviour.context, mock.behaviour.answers = 20, {"Why?": "Because."}
    long = "word " * 50 + "Why?"
    endpoint = connect()
    answers = endpoint.generate([long, [{"role": "user", "content": long}], "Why?"], 5, [])
    assert [(answer.output, answer.truncated) for answer in answers] == [
        ("Because.", True),
        ("Because.", True),
        ("Because.", False),
    ]
    [scored] = endpoint.score_choices([Question(long, [" a"])])
    assert scored.truncated.all()
    assert scored.values == pytest.approx([logprob(" Why?", " a")])
    with pytest.raises(StageError, match="'window'"):
        endpoint.score_text(long, " a")


@pytest.mark.parametrize("usage", [True, False])
def test_only_the_continuation_is_scored(mock, connect, usage):
    mock.behaviour.usage = usage
    endpoint = connect()
    [scored] = endpoint.score_choices([Question("Цвет неба:", [" blue", " очень синий"])])
    long = [logprob(" неба:", " очень"), logprob(" очень", " синий")]
    assert scored.values == pytest.approx([logprob(" неба:", " blue"), sum(long)])
    assert not scored.truncated.any()
    assert endpoint.score_text("Цвет неба:", " очень синий") == pytest.approx(long)


def test_a_token_that_spans_the_join_is_scored(connect):
    [scored] = connect().score_choices([Question("It is un", ["fair", " known"])])
    split = logprob(" is", " un") + logprob(" un", " known")
    assert scored.values == pytest.approx([logprob(" is", " unfair"), split])


@pytest.mark.parametrize("usage", [True, False])
@pytest.mark.parametrize(
    ("mode", "reason"),
    [("none", "ignores"), ("generated_only", "cover"), ("tail_only", "cover"), ("shifted", "shifted")],
)
def test_missing_or_wrong_prompt_logprobs_are_unavailable_with_the_reason(mock, connect, mode, reason, usage):
    mock.behaviour.prompt_logprobs, mock.behaviour.usage = mode, usage
    with pytest.raises(StageError, match=f"prompt log-probabilities.*{reason}"):
        connect().score_choices([Question("The sky is", [" blue"])])


def test_embeddings_keep_their_order_and_count_truncation(mock, connect):
    mock.behaviour.context = 30
    texts = [f"text number {at}" for at in range(70)]
    texts[40] = "first " + "long " * 100
    encoded = connect("embed").embed(texts, "text")
    assert np.flatnonzero(encoded.truncated).tolist() == [40]
    assert np.allclose(encoded.values[~encoded.truncated], [vector(text) for text in texts[:40] + texts[41:]])
    assert encoded.values[40] @ vector("first") > 1


def test_it_works_under_a_running_event_loop(connect):
    async def notebook_cell():
        return connect().generate(["?"], 50, [])

    assert asyncio.run(notebook_cell())[0].output == "The answer is four."
