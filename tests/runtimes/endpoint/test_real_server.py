"""Against `python -m llama_cpp.server`, with a tiny model."""

import pytest

from evalkit.runtimes.endpoint.client import Endpoint
from evalkit.runtimes.endpoint.launch import Launched
from evalkit.runtimes.protocols import Question
from evalkit.study import Variant
from tests.steps import unused_port


@pytest.fixture(scope="module")
def address(tiny_gguf, tmp_path_factory):
    port = unused_port()
    variant = Variant(
        endpoint=f"http://127.0.0.1:{port}/v1",
        launch=f"python -m llama_cpp.server --model '{tiny_gguf}' --host 127.0.0.1 --port {port} --n_ctx 256 "
        "--n_threads 1 --n_threads_batch 1 --embedding true --interrupt_requests false",
    )
    with Launched(variant, tmp_path_factory.mktemp("server") / "log"):
        yield variant.endpoint


@pytest.fixture(scope="module")
def llama(tiny_gguf):
    from llama_cpp import Llama

    return Llama(str(tiny_gguf), n_ctx=256, n_threads=1, n_threads_batch=1, logits_all=True, verbose=False)


def test_answers_are_the_models_plain_greedy_ones(address, llama):
    expected = llama("The sky is", max_tokens=12, temperature=0, repeat_penalty=1.0)["choices"][0]["text"]
    with Endpoint(Variant(endpoint=address, api="completions"), "generate") as endpoint:
        short, long = endpoint.generate(["The sky is", "blue " * 300], 12, [])
    assert (short.output, short.truncated, long.truncated) == (expected.strip(), False, True)


@pytest.mark.parametrize("api", ["chat", "completions"])
def test_a_load_test_gets_forced_lengths(address, requests, api):
    with Endpoint(Variant(endpoint=address, api=api), "generate") as endpoint:
        trial = endpoint.serve(requests(6, 16), concurrency=2, send_s=60, limit_s=60)
    assert [(timing.status, timing.output_tokens) for timing in trial.timings] == [("ok", 16)] * 6
    assert all(timing.counts_estimated for timing in trial.timings)  # its streams carry no usage


def test_choice_scores_equal_the_models_own(address, llama):
    context, choices = "Question: Which colour?\nAnswer:", [" blue", " très bleu"]
    with Endpoint(Variant(endpoint=address), "generate") as endpoint:
        [scored] = endpoint.score_choices([Question(context, choices)])
    for choice, value in zip(choices, scored.values, strict=True):
        tokens = llama.tokenize((context + choice).encode())
        llama.reset()
        llama.eval(tokens)
        logprobs = llama.logits_to_logprobs(llama.scores[: len(tokens)])
        first = len(llama.tokenize(context.encode()))
        assert value == pytest.approx(
            sum(logprobs[at - 1, tokens[at]] for at in range(first, len(tokens))), abs=0.02
        )
