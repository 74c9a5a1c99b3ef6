import json
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pytest
import sacrebleu
from rouge_score.rouge_scorer import RougeScorer

from evalkit.core.errors import InputError
from evalkit.tasks import matching
from evalkit.tasks.evaluate_modules import evaluate
from evalkit.tasks.generate import TASK
from tests.quality.made_up import grade

OUTPUTS = ["The cat sat on the mat, purring.", "Rain is due on Friday at 5 o'clock", "no idea"]
REFERENCES = ["A cat sat on the mat and purred.", "Rain is due on Monday at 5 o'clock.", "It is in Lima."]
MODULE = """
import datasets
import evaluate


class Length(evaluate.Metric):
    def _info(self):
        text = datasets.Value("string")
        features = datasets.Features({"predictions": text, "references": text})
        return evaluate.MetricInfo(description="", citation="", features=features)

    def _compute(self, predictions, references):
        if "boom" in predictions:
            raise ZeroDivisionError("no length")
        ratio = len("".join(predictions)) / len("".join(references))
        return {"ratio": ratio, "sizes": [len(text) for text in predictions], "version": "1"}
"""


def value(metric, outputs, references):
    return grade(metric, outputs, references).value.value


@pytest.mark.parametrize("metric", ["exact_match", "f1", "rouge_l", "chrf", "bleu"])
def test_identical_texts_score_one_in_any_script(metric):
    texts = ["भारत एक विशाल देश है।", "Москва — столица России.", "北京是中国的首都。", "A", "👍"]
    assert [value(metric, [text], [[text]]) for text in texts] == pytest.approx([1] * 5)
    assert value(metric, texts[:3], [["नदी"], ["кошка"], ["狗"]]) < 0.1


def test_chinese_gets_partial_credit_and_hindi_vowel_signs_count():
    assert value("f1", ["北京是首都"], [["上海是首都"]]) == pytest.approx(0.6)
    assert value("rouge_l", ["काम"], [["कीम"]]) == 0


def test_english_scores_are_those_of_the_standard_tools():
    single, double = [[text] for text in REFERENCES], [[text, "no idea at all"] for text in REFERENCES]
    for metric, peer in (("bleu", sacrebleu.corpus_bleu), ("chrf", sacrebleu.corpus_chrf)):
        for references in (single, double):
            expected = peer(OUTPUTS, list(zip(*references, strict=True))).score / 100
            assert value(metric, OUTPUTS, references) == pytest.approx(expected)
    rouge = [RougeScorer(["rougeL"]).score(*pair)["rougeL"] for pair in zip(REFERENCES, OUTPUTS, strict=True)]
    assert value("rouge_l", OUTPUTS, single) == pytest.approx(np.mean([score.fmeasure for score in rouge]))


@pytest.mark.parametrize(
    ("output", "expected", "same"),
    [
        ("The Eiffel Tower.", "eiffel  tower", 1),
        ("U.S.", "US", 1),
        ("70,000", "$70000", 1),
        ("3.5", "35", 0),
        ("-5", "5", 0),
        ("-$5", "$5", 0),
        (".5", "5", 0),
        ("3,5", "35", 0),
        ("2-1", "21", 0),
        ("10\N{EN DASH}15", "10-15", 1),
        ("1,00,000", "100,000", 1),
        ("A", "", 0),
        ("A.", "a", 1),
    ],
)
def test_exact_match_forgives_form_but_not_meaning(output, expected, same):
    assert matching.exact_match(output, expected) == same


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("9 * 2 = <<9*2=18>>18\n#### 18", "18"),
        ("#### 18\n\nQuestion: Tom has 3 cats", "18"),
        ("#### 12. Add up\nThat gives 7.", "7"),
        ("He made $70,000.", "70000"),
        ("It is 18.00 dollars", "18"),
        ("so 5-3", "3"),
        ("a loss of -$1,200.50", "-1200.5"),
        ("about .5", "0.5"),
        ("1,2,3", "3"),
        ("答案是-4", "-4"),
        ("The area is 25 m².", "25"),
        ("3 moles of CO₂", "3"),
        ("That leaves 3/2 cups.", "1.5"),
        ("$18/day", "18"),
        ("5/0", "0"),
        (r"\boxed{70{,}000}", "70000"),
        ("Rs 1,00,000", "100000"),
    ],
)
def test_the_final_number_is_read_as_people_write_it(text, number):
    assert matching.final_number(text) == Decimal(number)


def test_an_answer_without_a_number_is_wrong():
    assert (
        value("final_number", ["no idea", "no idea", "so 18"], [["#### 18"], ["Paris"], ["#### 18"]]) == 1 / 3
    )


def test_every_gsm8k_answer_has_its_number(shared_data):
    for line in (shared_data / "sets" / "gsm8k_test.jsonl").read_text().splitlines():
        answer = json.loads(line)["answer"]
        assert matching.final_number(answer) == int(answer.split("####")[1].replace(",", ""))


def test_json_is_valid_only_by_the_standard():
    texts = [' {"a": [1]}\n', "{'a': 1}", "NaN", "```json\n{}\n```", "", "[" * 10**5]
    assert [matching.is_json(text) for text in texts] == [True] + [False] * 5


def test_grading_loads_no_torch_and_prints_nothing():
    program = (
        "import sys; from tests.quality.made_up import grade;"
        "grade('f1', ['a'], [['a']]); sys.exit('torch' in sys.modules or 'transformers' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout + done.stderr) == (0, "")


@pytest.fixture
def module(tmp_path, monkeypatch):
    monkeypatch.setattr(evaluate.config, "HF_METRICS_CACHE", tmp_path / "metrics")
    path = tmp_path / "length.py"
    path.write_text(MODULE)
    return f"evaluate:{path}"


def test_any_evaluate_module_can_be_named(module):
    TASK.check_metrics(["f1", f"{module}:ratio"], trust_remote_code=False)
    outputs, references = ["ab", "abcd", "abc"] * 4, [["abcdef"]] * 12
    measure = grade(f"{module}:ratio", outputs, references)
    assert measure.value.low < measure.value.value == 0.5 < measure.value.high
    assert measure.minus(measure).low < 0
    assert value(f"{module}:sizes", outputs, references) == 3


def test_a_module_that_fails_on_one_variant_still_scores_the_next(module):
    assert "no length" in grade(f"{module}:ratio", ["boom"], [["a"]]).reason
    assert "one reference" in grade(f"{module}:ratio", ["a"], [["a", "b"]]).reason
    assert value(f"{module}:ratio", ["a"], [["ab"]]) == 0.5


@pytest.mark.parametrize(
    ("suffix", "message"),
    [("", "gives 2 figures"), (":ration", "Did you mean 'ratio'"), ("x.py", "be loaded")],
)
def test_a_bad_module_is_refused_beforehand(module, suffix, message):
    with pytest.raises(InputError, match=message):
        TASK.check_metrics([module + suffix], trust_remote_code=True)
