"""A decision is findings and typed rows, in memory and after it has been stored."""

import json
import pickle
import shutil
from pathlib import Path

import pandas as pd
import pytest

from evalkit.core.errors import InputError
from evalkit.core.findings import NOTHING, headed, joined, quoted, wording
from evalkit.run import Run
from evalkit.run.decision import CostRow, stored_decision
from evalkit.run.findings import StoredFindings, store_findings
from evalkit.stages import cost
from tests.cost.runs import ALL, study_of

STORED = Path(__file__).parents[1] / "stored" / "v1"
T4 = {"name": "t4", "variant": "q8_0", "price": "1/month", "capacity": "20/s", "assume": ["quality"]}


@wording
def grouped(count, column):
    return f"Items form {count} groups, by the column {column}. Set 'group' to change that."


def forget_findings(run):
    """As a folder of an earlier release."""
    (run.path / "records" / "findings.json").unlink()


@pytest.mark.parametrize("column", ["SECRET", "the buyers' SECRET", "a\n' SECRET"])
def test_a_private_value_is_left_out_whatever_it_holds_and_the_rest_stays(empty, column):
    note = headed("triage", joined([NOTHING, grouped(4, quoted(column)), grouped(1, "id")]))
    store_findings(empty, "quality", [note, "A plain text."])
    for found in (note, pickle.loads(pickle.dumps(note)), StoredFindings(empty).of(str(note), on_data=True)):
        assert found == note and found.names == ["triage"]
        assert found.redacted == f"triage: {grouped(4, '(left out)')} {grouped(1, 'id')}"
        first, _ = found.shareable().values["said"].parts
        assert (first.code, first.values) == ("grouped", {"count": 4, "column": "(left out)"})


@pytest.mark.parametrize("content", [None, "{", "[1]", '{"quality": 1}', '{"quality": [1]}'])
def test_a_note_without_its_finding_loses_all_that_it_quotes(empty, content):
    note = grouped(4, quoted("SECRET"))
    store_findings(empty, "quality", [note])
    forget_findings(empty)
    if content:
        (empty.path / "records" / "findings.json").write_text(content)
    found = StoredFindings(empty).of(str(note), on_data=True)
    assert (found, found.code) == (note, "") and "SECRET" not in found.redacted


def test_each_sentence_has_its_code_and_values_when_it_is_read_back(run):
    made = cost.run_stage(study_of(ALL, offers=[T4]), run)
    for decision in (made, stored_decision(run)):
        assert (decision.reason.code, decision.reason.names) == ("wins", ["q8_0@t4"])
        assert decision.reason.values["on_trust"] == decision.winner.on_trust == ["quality", "capacity"]
        dearer = decision.row("q8_0@local").reason
        assert (dearer.code, dearer.values["more_usd"]) == ("dearer", pytest.approx(19))
        (trust,) = decision.winner.flags.parts
        assert (trust.code, trust.values["reason"].code) == ("taken_on_trust", "scored_elsewhere")
        assert decision.warnings[0].values == {"names": ["q8_0@t4"], "said": trust}
        assert decision.row("q4_0@local").failed_gates == ["quality"]


def test_the_types_hold_all_that_the_files_do(run, tmp_path):
    cost.run_stage(study_of(ALL, offers=[T4, "aws/g6.xlarge"]), run)
    assert tuple(run.table("cost")) == CostRow._fields
    for folder in (run, Run(shutil.copytree(STORED, tmp_path / "old"))):
        decision, table = stored_decision(folder), folder.table("cost")
        assert decision.summary == json.loads((folder.path / "decision.json").read_bytes())
        pd.testing.assert_frame_equal(decision.table[list(table)], table, check_dtype=False)


@pytest.mark.parametrize("older", [False, True])
def test_an_error_that_may_quote_a_prompt_is_private_wherever_it_is_told(run, older):
    lost = {"variant": "q8_0", "status": "failed", "failed_in": "speed", "error": "400: SECRET is too long."}
    run.write_table("variants", pd.DataFrame([lost | {"machine": "local"}]))
    made = cost.run_stage(study_of(["q8_0"], offers=[T4]), run)
    if older:
        forget_findings(run)
    for decision in (made, stored_decision(run)):
        assert "SECRET" in decision.reason and "SECRET" in decision.subject.reason
        shared = decision.shareable()
        assert "SECRET" not in json.dumps(shared.summary) + shared.table.to_csv()
        assert shared.subject.reason == "It did not run: an error (left out)."


def test_a_folder_has_no_decision_until_it_is_decided_and_a_damaged_one_is_named(run):
    assert stored_decision(run) is None
    cost.run_stage(study_of(["q8_0"]), run)
    run.write_table("cost", run.table("cost").assign(usd_per_month="twenty"))
    with pytest.raises(InputError, match=r"cost\.csv is damaged"):
        stored_decision(run)
