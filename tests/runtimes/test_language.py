"""Both runtimes on the tiny model, against plain transformers."""

from dataclasses import replace

import gguf
import llama_cpp
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from evalkit.core.errors import StageError
from evalkit.runtimes.engine import EngineJob, EngineSettings
from evalkit.runtimes.language import BLOCK, OWN_TOKENS, prompt_tokens
from evalkit.runtimes.llamacpp import native
from evalkit.runtimes.protocols import Question, Request
from evalkit.runtimes.runtime import Build, runtime_named
from evalkit.tasks.json_answers import fits
from tests import ggufs

PROMPTS = ["The", "A class definition is an executable statement, and it defines", "If the name is bound"]


@pytest.fixture(scope="module", params=["transformers", "llama.cpp"])
def build(request, tiny_model, tiny_gguf):
    path, precision = (tiny_model, "fp32") if request.param == "transformers" else (tiny_gguf, "f16")
    return Build(runtime_named(request.param), str(path), precision, "generate", 512)


@pytest.fixture(scope="module")
def model(build):
    return build.load(1)


@pytest.fixture(scope="module")
def plain(tiny_model):
    original = AutoModelForCausalLM.from_pretrained(tiny_model)

    @torch.no_grad()
    def logprobs(tokens):
        return original(torch.tensor([tokens])).logits[0].log_softmax(-1).numpy()

    return logprobs


def test_choices_behind_a_shared_prefix_score_as_they_would_alone(model, plain):
    questions = [Question(prompt, [" an object", " an exception is raised", " none"]) for prompt in PROMPTS]
    for question, scored in zip(questions, model.score_choices(questions), strict=True):
        first = len(model.tokenize(question.prompt))
        for choice, value in zip(question.continuations, scored.values, strict=True):
            tokens = model.tokenize(question.prompt + choice)
            expected = plain(tokens)[np.arange(first - 1, len(tokens) - 1), tokens[first:]].sum()
            assert value == pytest.approx(expected, abs=0.05)


def test_a_token_that_spans_the_join_is_still_scored(model):
    assert len(model.tokenize("is th" + "e")) <= len(model.tokenize("is th"))
    [scored] = model.score_choices([Question("is th", ["e", "at"])])
    assert (scored.values < -0.01).all()


def test_a_question_longer_than_the_context_keeps_its_end_and_is_counted(model):
    long, short = model.score_choices([Question("word " * 900, [" a", " b"]), Question("word", [" a", " b"])])
    assert long.truncated.all() and not short.truncated.any() and np.isfinite(long.values).all()


def test_answers_are_plain_greedy_whatever_the_batch_and_the_checkpoints_sampling(model, plain):
    together = [answer.output for answer in model.generate(PROMPTS, 6, [])]
    assert together == [model.generate([prompt], 6, [])[0].output for prompt in PROMPTS]
    tokens = model.tokenize(PROMPTS[1])
    for _ in range(6):
        tokens.append(int(plain(tokens)[-1].argmax()))
    assert together[1] == model.tokenizer.decode(tokens[-6:]).strip()


def test_an_answer_is_cut_at_a_stop_string(model):
    [whole] = model.generate(PROMPTS[1:2], 12, [])
    mark = whole.output[len(whole.output) // 2 :][:2]
    [cut] = model.generate(PROMPTS[1:2], 12, [mark])
    assert cut.output == whole.output.partition(mark)[0].strip() and whole.cut_off and not cut.cut_off


def test_reasoning_that_the_prompt_opened_and_the_limit_cut_off_is_not_an_answer(model):
    plain, reasoning = model.generate(["Why?", "Why? <think>\n"], 8, [])
    assert plain.output and (reasoning.output, reasoning.cut_off) == ("", True)


def test_decoding_gives_the_text_back(model):
    text = "if a != b , it 's  très bien ."
    assert model.tokenizer.decode(model.tokenize(text)) == text


def test_a_byte_pair_vocabulary_keeps_the_spaces_before_punctuation(tmp_path):
    """Or answers would differ between runtimes, and bits per byte would be counted over too few bytes."""
    writer = gguf.GGUFWriter(tmp_path / "vocabulary.gguf", "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("llama-bpe")
    writer.add_token_list([*map(chr, range(33, 127)), "Ċ", "Ġ", "Ġa"])
    writer.add_token_merges(["Ġ a"])
    ggufs.finish(writer)
    tokenizer, text = (
        runtime_named("llama.cpp").tokenizer(tmp_path / "vocabulary.gguf", False),
        " a != b , it 's a .",
    )
    assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize("prompt", ["Hello", [{"role": "user", "content": "Hello"}]])
def test_there_is_exactly_one_bos(model, prompt):
    tokens = model.tokenize(prompt)
    assert tokens[0] == model.tokenizer.bos and tokens.count(model.tokenizer.bos) == 1


def test_a_model_without_bos_gets_none(model, monkeypatch):
    bos = model.tokenizer.bos
    monkeypatch.setattr(model.tokenizer, "bos", None)
    assert bos not in prompt_tokens(model.tokenizer, "Hello")


def test_logits_come_in_bounded_blocks_however_long_the_text(model, plain):
    tokens = np.random.default_rng(0).integers(3, 600, 512).tolist()
    blocks = [block.values.copy() for block in model.logits(tokens, 0)]
    assert max(map(len, blocks)) <= BLOCK < len(tokens)
    logprobs = torch.tensor(np.concatenate(blocks)).log_softmax(-1).numpy()
    assert np.abs(logprobs - plain(tokens)).mean() < 0.01


def test_both_thread_counts_are_those_given_and_not_the_librarys_own(tiny_gguf):
    model = Build(runtime_named("llama.cpp"), str(tiny_gguf), "f16", "generate", 512).load(3)
    handle = model.stepper(EngineSettings(1, 64))._context.handle
    assert (llama_cpp.llama_n_threads_batch(handle), llama_cpp.llama_n_threads(handle)) == (3, 3)
    model.set_threads(prefill=2, decode=1)
    assert (llama_cpp.llama_n_threads_batch(handle), llama_cpp.llama_n_threads(handle)) == (2, 1)


def test_a_gpu_that_is_not_there_is_an_error_and_not_a_cpu_run(build):
    if torch.cuda.is_available():
        pytest.skip("this machine has a GPU")
    with pytest.raises(StageError, match="cuda was asked for"):
        replace(build, device="cuda").load(1)


@pytest.mark.parametrize(
    ("layers", "placement"), [(2, "2 of 3 layers on the GPU"), (3, "GPU"), (None, "GPU")]
)
def test_layers_go_to_the_named_device_and_are_counted(tiny_gguf, monkeypatch, layers, placement):
    monkeypatch.setitem(native._GPUS, "cuda", "CPU")  # the one device that every machine has
    build = Build(
        runtime_named("llama.cpp"), str(tiny_gguf), "f16", "generate", 512, device="cuda", gpu_layers=layers
    )
    model = build.load(1)
    assert model.facts()["placement"] == placement and model.generate(PROMPTS[:1], 2, [])[0].output


SCHEMA = (
    '{"properties": {"size": {"enum": ["groß", 7]}, "ok": {"type": "boolean"}}, "required": ["size", "ok"]}'
)


def test_llama_cpp_keeps_to_a_schema_in_every_slot_and_in_timing(model, build):
    answers = model.generate(PROMPTS * 4, 60, [], SCHEMA)
    kept = build.runtime.name == "llama.cpp"
    assert {(each.constrained, fits(SCHEMA, each.output), not each.cut_off) for each in answers} == {
        (kept,) * 3
    }
    job = EngineJob(model.tokenize(PROMPTS[0]), 90)
    model.engine(EngineSettings(2, 128, schema=SCHEMA)).complete([job])
    assert len(job.output) == 90 and (model.tokenizer.decode(job.output).count('"size"') > 1) == kept


def test_a_schema_that_no_grammar_expresses_leaves_decoding_free(model):
    assert model.generate(PROMPTS, 5, [], '{"not": {}, "items": false}') == model.generate(PROMPTS, 5, [])


RULES = "Each name refers to an object, and is bound by a statement. " * 8
OTHER_RULES = "An exception is raised at the point where the error is detected. " * 8


def asked(rules, numbers):
    return [f"{rules}{number} {PROMPTS[1]} {PROMPTS[number % 3]}" for number in numbers]


@pytest.fixture
def evaluated(model, build, monkeypatch):
    """The count of tokens in each forward pass."""
    counts, decode = [], native.LlamaContext.decode
    assert model.shares_prefixes
    model.stepper(EngineSettings(1, 64))  # so that no earlier test's prefix is held
    if build.runtime.name == "llama.cpp":
        monkeypatch.setattr(
            native.LlamaContext, "decode", lambda own, rows: counts.append(len(rows)) or decode(own, rows)
        )
        yield counts
    else:
        with model._model.register_forward_pre_hook(lambda _, given: counts.append(given[0].numel())):
            yield counts


def plainly(model, monkeypatch, *arguments):
    with monkeypatch.context() as patch:
        patch.setattr(type(model), "shares_prefixes", property(lambda _: False))
        return model.generate(*arguments)


@pytest.mark.parametrize("systems", [[RULES], [RULES, OTHER_RULES]], ids=["one", "two"])
def test_a_shared_prefix_is_evaluated_once_and_changes_no_answer(model, evaluated, monkeypatch, systems):
    prompts = [text for number in range(12) for text in asked(systems[number % len(systems)], [number])]
    answers, once = model.generate(prompts, 6, []), sum(evaluated)
    prefixes = [len(model.tokenize(rules)) for rules in systems]
    own = max(len(model.tokenize(text)) - prefixes[at % len(systems)] for at, text in enumerate(prompts))
    assert once <= sum(prefixes) + len(prompts) * (max(own, OWN_TOKENS) + 1 + 6)
    assert answers == plainly(model, monkeypatch, prompts, 6, [])
    assert sum(evaluated) - once >= sum(answer.input_tokens for answer in answers) > 3 * once


def test_the_prefix_lasts_from_batch_to_batch_as_far_as_it_is_the_same(model, evaluated, monkeypatch):
    batches = [asked(RULES + "Next ", [0, 1, 2]), asked(RULES + "Or else, ", [3, 4]), asked(RULES, [5])]
    answers = [model.generate(batches[0], 6, [])]
    for batch in batches[1:]:
        evaluated.clear()
        answers.append(model.generate(batch, 6, []))
        assert sum(evaluated) < len(model.tokenize(RULES))
    assert answers == [plainly(model, monkeypatch, batch, 6, []) for batch in batches]


@pytest.mark.parametrize(
    ("prompts", "schema"),
    [
        ([RULES, RULES, RULES + "The"], ""),
        ([RULES[:200] + "The", RULES[:200] + OTHER_RULES], ""),  # more padding than prefix
        ([*asked(RULES, [0, 1]), "The", RULES * 9], ""),  # one shares nothing, and one is cut to the context
        ([RULES + "Why? <think>\n"] * 2, ""),
        (asked(RULES, range(10)), SCHEMA),
    ],
    ids=["copies", "uneven", "mixed", "reasoning", "schema"],
)
def test_odd_batches_are_answered_as_without_a_shared_prefix(model, monkeypatch, prompts, schema):
    assert model.generate(prompts, 8, [], schema) == plainly(model, monkeypatch, prompts, 8, [], schema)


def test_timing_gains_nothing_from_a_prefix_that_scoring_holds(model, evaluated):
    prompts = asked(RULES, [0, 1])
    model.generate(prompts, 2, [])
    evaluated.clear()
    requests = [Request(prompt, 0, 1) for prompt in prompts]
    model.engine(EngineSettings(1, 512)).serve(requests, concurrency=1, send_s=99, limit_s=99)
    assert sum(evaluated) == sum(len(model.tokenize(prompt)) for prompt in prompts)
