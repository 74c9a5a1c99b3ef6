"""Functions as metrics: their source, their names in a study, and the try that comes before any model."""

import linecache
import runpy
import subprocess
import sys
from uuid import uuid4

import pandas as pd
import pytest

from evalkit import InputError, load_study
from evalkit.inputs.sets import load_set
from evalkit.stages.quality.sample_size import size_warning
from evalkit.study.function_source import standalone
from evalkit.study.sets import metric_of
from evalkit.tasks import functions
from evalkit.workflows.study_request import make_request

QA = pd.DataFrame({"question": ["One?", "Two?", "Three?"], "answer": ["one", "two", "three"]})
NOTEBOOK = """
import functools, re, urllib.parse
import numpy as np
import pandas as pd
from collections import Counter as Bag

SKIPPED, WORD, WEIGHTS = {"the", "a"}, re.compile(r"[a-z]+", re.I), {"hit": np.float64(0.5), "cap": float("inf")}
unrelated = pd.DataFrame({"private": [1]})

@functools.cache
def words(text, skipped=SKIPPED):
    # Articles say nothing.
    return Bag(word for word in WORD.findall(urllib.parse.unquote(text)) if word not in skipped)

split = words

def score(output: pd.Series, reference):
    return float(np.clip(WEIGHTS["hit"] * len(split(output) & split(reference)), 0, WEIGHTS["cap"]))
"""


def defined(source, name="score"):
    """As a notebook's cell defines it: the source is in no file."""
    file, names = f"<cell {uuid4().hex}>", {"__name__": "__main__"}
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    exec(compile(source, file, "exec"), names)
    return names[name]


def study_with(*metrics, **keys):
    sets = [{"name": "qa", "kind": "generate", "data": QA, "metrics": list(metrics)}]
    return make_request({"model": "a/b", "sets": sets, **keys}).study


def probe(metric):
    data = load_set(study_with(metric).sets[0], 0)
    data.spec.task.check_functions(data)
    return next(iter(data.spec.functions.values()))


def myScore(output, reference):
    return output == reference


def distance(output, reference):
    return abs(len(output) - len(reference))


def test_it_is_stored_with_what_it_uses_and_runs_in_a_bare_process():
    _, source = standalone(defined(NOTEBOOK))
    asks = source + "print(score('the%20Red fox', 'a Red hen'))"
    assert subprocess.check_output([sys.executable, "-I", "-c", asks], text=True) == "0.5\n"
    assert "# Articles say nothing." in source and "unrelated" not in source and "pandas" not in source
    assert (
        standalone(defined(NOTEBOOK))[1] == source != standalone(defined(NOTEBOOK.replace("0.5", "0.4")))[1]
    )


def test_a_closure_keeps_its_values_and_its_texts(tmp_path):
    ending = "!"

    def score(output, reference):
        return f"""{output}
        {reference}{ending}"""

    (tmp_path / "stored.py").write_text(standalone(score)[1])
    assert runpy.run_path(tmp_path / "stored.py")["score"]("a", "b") == score("a", "b")


def test_a_helper_from_the_users_own_module_is_stored_and_the_module_is_not(tmp_path, monkeypatch):
    (tmp_path / "my_cleaning.py").write_text("def tidy(text):\n    return text.strip()\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert "text.strip()" in standalone(defined("from my_cleaning import tidy\ndef score(a, b): tidy(a)"))[1]
    with pytest.raises(InputError, match="write from my_cleaning import NAME"):
        standalone(defined("import my_cleaning\ndef score(a, b): my_cleaning.tidy(a)"))


@pytest.mark.parametrize(
    ("source", "error"),
    [
        ("score = lambda a, b: 1", "a function with a name"),
        ("import functools\nscore = functools.partial(max, 0)", "this is a partial"),
        ("import random\nrng = random.Random()\ndef score(a, b): rng.random()", "'rng' holds a Random"),
        ("class Rule: ...\ndef score(a, b): Rule()", "'Rule' holds a class of your own"),
        ("def score(a, b): later(a)", "uses 'later', which is not defined"),
        ("API_KEY = 'made-up'\ndef score(a, b): API_KEY", "may be a secret"),
        ("K = 1\ndef score(a, b, k=K): k\nK = 2", "'k' in 'score' has changed"),
        ("import functools\ndef score(a, b): 1\nscore = functools.cache(score)", "how it is wrapped"),
        ("exec('def score(a, b): 1')", "no plain def for 'score'"),
    ],
)
def test_what_cannot_be_stored_says_why(source, error):
    with pytest.raises(InputError, match=rf"sets\.0\.metrics\.0: .*{error}"):
        study_with(defined(source))


@pytest.mark.parametrize(
    ("source", "error"),
    [
        ("def score(output): return 1", "the model's output, and then the reference"),
        ("def score(reference, output): return 1", "the model's output, and then the reference"),
        ("def score(a, b): return int(a)", "failed on item ., with ValueError"),
        ("def score(a, b): a == b", "returned None"),
        ("def score(a, b): return float('nan')", "returned nan"),
        ("def score(a, b): return {'f1': 1}", "returned a dict"),
        ("def score(a, b): return 100 * (a == b)", 'returned 100 .* outside 0 to 1.*"bounds"'),
        ("def score(a, b): return a != b", 'wrong answers higher than right ones.*"better": "lower"'),
    ],
)
def test_a_function_that_is_no_score_is_refused_before_any_model_loads(source, error):
    with pytest.raises(InputError, match=error):
        probe(defined(source))


def test_it_may_ask_for_the_prompt_and_the_best_reference_counts():
    named = probe(defined("def score(output, reference, prompt): return output + prompt == reference"))
    assert functions.scores(named, [functions.Case("1", "b", "a", ["x", "ab"])]).tolist() == [1]
    named = probe({"function": distance, "better": "lower", "bounds": [0, 9]})
    assert functions.scores(named, [functions.Case("1", "", "a", ["abcd", "abc"])]).tolist() == [2]


@pytest.mark.parametrize("written", [myScore, "myScore", "python:myScore"])
def test_a_gate_names_it(written):
    study = study_with("f1", myScore, gates=[{"set": "qa", "metric": written, "within": 0.1}])
    assert study.metrics_of(study.sets[0]) == ["f1", "python:myScore"] and load_study(study.dump()) == study
    assert (metric_of("python:myScore").better, metric_of("python:myScore").bounds) == ("higher", (0, 1))


def test_a_declared_direction_and_scale_are_known_from_the_name_alone():
    declared = {"function": distance, "better": "lower", "bounds": [0, 12.5]}
    (gate,) = study_with(declared, gates=[{"set": "qa", "metric": distance, "within": 1.25}]).gates
    assert gate.metric == "python:distance:lower:0..12.5"
    assert (metric_of(gate.metric).better, metric_of(gate.metric).bounds) == ("lower", (0, 12.5))
    assert "at least 36 items" in size_warning(gate, 3, "items")  # as for 0.1 on a scale of 0 to 1


@pytest.mark.parametrize(
    ("metrics", "keys", "error"),
    [
        ([{"function": distance, "bounds": [0, 9]}], {}, "better: this key is required"),
        ([{"function": distance, "better": "lower", "bounds": [9, 0]}], {}, "the least and the most"),
        ([defined("def f1(a, b): 1", "f1")], {}, "another metric named 'f1'"),
        (["python:my_score"], {}, "with its file"),
        (["python:absent.py:my_score"], {}, "absent.py: No such file"),
        (
            ["f1"],
            {"gates": [{"set": "qa", "metric": myScore, "within": 0.1}]},
            "add myScore to the 'metrics'",
        ),
        ([myScore], {"gates": [{"set": "qa", "metric": myScore, "at_least": 80}]}, "runs from 0 to 1"),
    ],
)
def test_a_study_that_names_one_badly_is_refused(metrics, keys, error):
    with pytest.raises(InputError, match=error):
        study_with(*metrics, **keys)


def test_a_study_file_names_one_and_an_edit_makes_another_study(tmp_path):
    (tmp_path / "scores.py").write_text("def same(a, b): return a == b\ndef apart(a, b): return a != b")
    (file := tmp_path / "study.yaml").write_text(
        "model: a/b\nsets: [{name: qa, kind: generate, path: qa.csv, metrics: "
        "[python:scores.py:same, {function: scores.py:apart, better: lower}]}]"
    )
    first = make_request(file)
    assert first.study.sets[0].listed_metrics == ["python:same", "python:apart:lower"]
    assert make_request(file) == first and first.amended({"seed": 1}).study.sets == first.study.sets
    (tmp_path / "scores.py").write_text("def alike(a, b): return 1")
    assert make_request(file).study != first.study
    with pytest.raises(InputError, match=r"scores\.py has no function 'same'"):
        probe(f"python:{tmp_path}/scores.py:same")
