"""What the cache keeps of scoring: raw results, and the reference's distributions."""

import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import save_file
from scipy.special import log_softmax

from evalkit.runtimes.protocols import Logits
from evalkit.runtimes.runtime import Build, runtime_named
from evalkit.stages.quality.scoring import Store
from evalkit.tasks.divergence import ReferenceStates, ScoreWindows


def damaged(content, step):
    """Emptied, cut short, and with one bit changed at every `step` bytes."""
    yield from (b"", content[: len(content) // 2], content[:-1])
    for place in range(0, len(content), step):
        yield content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :]


def test_damaged_scores_are_dropped_wherever_the_damage_is(tmp_path):
    Store(tmp_path).add(["key"], [{"tokens": 3, "nll": 1.5}])
    (file,) = tmp_path.iterdir()
    assert Store(tmp_path).rows == {"key": {"tokens": 3, "nll": 1.5}}
    for content in damaged(file.read_bytes(), 5):
        file.write_bytes(content)
        assert Store(tmp_path).rows == {}


class Bigrams:
    """A language model whose logits are known: each token's own vector, through an output layer."""

    def __init__(self, folder, seed, cap=None, vocabulary=50):
        self.vectors, self.layer = np.random.default_rng(seed).normal(size=(2, vocabulary, 4)).astype("f4")
        self.cap, self.build = cap, Build(runtime_named("transformers"), str(folder), "fp32", "generate", 512)
        folder.mkdir(exist_ok=True)
        save_file({"head": self.layer}, folder / "model.safetensors")

    def values(self, tokens):
        plain = self.vectors[tokens] @ self.layer.T
        return self.cap * np.tanh(plain / self.cap) if self.cap else plain

    def logits(self, tokens, first, hidden):
        for start in range(first, len(tokens), 8):
            block = tokens[start : start + 8]
            yield Logits(self.values(block), self.vectors[block] if hidden else None)


@pytest.fixture
def score(tmp_path, monkeypatch):
    monkeypatch.setenv("EVALKIT_CACHE", str(tmp_path))

    def score(model, tokens, is_reference):
        [row] = ScoreWindows("reference", is_reference).run(model, [(list(tokens), "window")])
        return SimpleNamespace(**row)

    return score


@pytest.mark.parametrize("cap", [None, 2.0])
@pytest.mark.parametrize("length", [40, 50])  # the last block of 50 holds no scored position
def test_a_window_of_several_blocks_is_compared_position_by_position(score, tmp_path, cap, length):
    reference, variant = Bigrams(tmp_path / "reference", 0, cap), Bigrams(tmp_path / "variant", 1)
    tokens = np.random.default_rng(2).integers(0, 50, length)
    score(reference, tokens, True)
    row = score(variant, tokens, False)
    p, q = (log_softmax(model.values(tokens[length // 2 : -1]), axis=1) for model in (reference, variant))
    assert row.kl == pytest.approx((np.exp(p) * (p - q)).sum(axis=1), rel=2e-3)
    assert row.nll == pytest.approx(-q[np.arange(len(q)), tokens[length // 2 + 1 :]].sum(), rel=1e-5)


def test_the_logits_of_a_long_window_are_never_in_memory_at_once(score, tmp_path):
    model = Bigrams(tmp_path / "model", 0, cap=2.0, vocabulary=20_000)
    tracemalloc.start()
    score(model, range(1000), True)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < (tmp_path / "states" / "reference" / "window.npy").stat().st_size / 2


@pytest.mark.parametrize("name", ["window.npy", "output_layer.json"])
def test_damaged_states_count_as_missing_wherever_the_damage_is(score, tmp_path, name):
    score(Bigrams(tmp_path / "model", 0), range(20), True)
    file = tmp_path / "states" / "reference" / name
    assert ReferenceStates(file.parent).has("window")
    for content in damaged(file.read_bytes(), 3):
        file.write_bytes(content)
        assert not ReferenceStates(file.parent).has("window")


def test_states_count_as_missing_once_other_weights_are_saved_over_the_references(score, tmp_path):
    score(Bigrams(tmp_path / "model", 0), range(20), True)
    Bigrams(tmp_path / "model", 1)
    assert not ReferenceStates(tmp_path / "states" / "reference").has("window")
