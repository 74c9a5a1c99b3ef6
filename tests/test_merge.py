import shlex
import shutil

import pandas as pd
import pytest
from bs4 import BeautifulSoup

from evalkit.core.errors import InputError
from evalkit.core.files import file_sha256
from evalkit.report import Report, server_command
from evalkit.run import Note, Run
from evalkit.stages.cost import what_if
from evalkit.study import stored_study
from evalkit.workflows.merge import merge, unpriced
from evalkit.workflows.run_setup import amend
from evalkit.workflows.serve.choice import choose
from tests.commands import command
from tests.measured import copy_of_run, measure

pytestmark = pytest.mark.slow


def contents(*runs):
    return {file: file_sha256(file) for run in runs for file in run.path.rglob("*") if file.is_file()}


def set_study(run, **keys):
    run.update_manifest(study=run.manifest["study"] | keys)


@pytest.fixture
def one(tiny_model, tmp_path):
    return copy_of_run(tiny_model, tmp_path / "one")


@pytest.fixture
def two(tiny_model, tmp_path):
    return copy_of_run(tiny_model, tmp_path / "two")


@pytest.fixture
def merged(one, two, tmp_path):
    return lambda name="other": merge([str(one.path), f"{name}={two.path}"], tmp_path / "both")


def test_two_runs_make_one_report_in_which_both_machines_are_measured(tiny_model, one, tmp_path):
    set_study(one, offers=[{"name": "small", "price": "99/month", "vcpus": 1}])
    keys = {"machine": {"name": "small", "price": "5/month"}, "variants": ["f16", "q4_0"]}
    keys["gates"] = [{"set": "docs", "metric": "perplexity", "at_most": 1}]  # the first run's gates stand
    small = measure(tmp_path / "small", tiny_model, **keys)
    before, both = contents(one, small), Run(tmp_path / "both")

    done = command("merge", one.path, small.path, "--out", both.path)

    assert done.returncode == 0, done.stderr
    assert contents(one, small) == before
    cost = both.table("cost").set_index("candidate")
    assert set(cost.index) == {"f16@box", "q8_0@box", "f16@small", "q4_0@small"}
    assert set(cost["evidence"]) <= {"measured", "simulated"}
    assert cost["usd_per_month"].groupby(cost["offer"]).max().to_dict() == {"box": 20, "small": 5}
    assert both.decision["recommended"].endswith("@small")
    assert "q4_0@small" in both.report.read_text()
    assert list(both.manifest["hardware"]) == list(both.manifest["versions"]) == ["box", "small"]
    for run, machine in ((one, "box"), (small, "small")):
        for read, names in (("table", "variants quality speed"), ("records", "items requests steps engines")):
            for name in names.split():
                rows, own = getattr(both, read)(name), getattr(run, read)(name)
                rows = rows.loc[rows["machine"] == machine, own.columns].reset_index(drop=True)
                pd.testing.assert_frame_equal(rows, own, check_dtype=False)


def test_quality_counts_only_for_the_machine_that_produced_it(one, two, merged):
    two.discard("quality")
    both = merged()
    verdicts = what_if(stored_study(both), both).table.set_index("candidate")["verdict"]
    assert (verdicts["q8_0@box"], verdicts["q8_0@other"]) == ("pass", "inconclusive")


def test_each_machine_keeps_its_own_builds_and_notes(one, two, merged):
    entries = two.manifest["variants"]
    entries["q8_0"]["build"]["path"], entries["f16"]["sha256"] = "/theirs/q8_0.gguf", "0" * 64
    two.update_manifest(
        variants=entries, hardware={"box": two.manifest["hardware"]["box"] | {"cpu": "Other"}}
    )
    one.set_notes("speed", [Note("Both say so.")])
    two.set_notes("speed", [Note("Both say so."), Note("It was noisy.", warning=True)])
    both = merged()
    assert "/theirs/q8_0.gguf" in server_command(both, "q8_0", "other")
    assert "/theirs/q8_0.gguf" not in server_command(both, "q8_0", "box")
    assert both.notes("speed") == [Note("Both say so."), Note("On other: It was noisy.", warning=True)]
    assert Note("f16 on other is not byte for byte the file on box.") in both.notes("quantize")
    assert [each.machine for name in ("q8_0", "q8_0@other") for each in choose(both, [name], print)] == [
        "box",
        "other",
    ]


@pytest.mark.parametrize(
    ("part", "named"),
    [("models", "the hash of the model of variant 'q8_0'"), ("data", "the hash of set 'docs'")],
)
def test_another_hash_is_refused_and_named(two, merged, tmp_path, part, named):
    two.update_manifest(
        **{part: {key: each | {"sha256": "f" * 64} for key, each in two.manifest[part].items()}}
    )
    with pytest.raises(InputError, match=f"{named}: [0-9a-f]{{16}} against f{{16}}"):
        merged()
    assert not (tmp_path / "both").exists()


def test_other_settings_under_one_name_are_refused_and_named(two, merged):
    study = two.manifest["study"]
    study["variants"][1]["kv_cache"], study["sets"][0]["limit"], study["seed"] = "q8_0", 3, 7
    two.update_manifest(study=study)
    with pytest.raises(InputError) as refusal:
        merged()
    for line in (
        "'kv_cache' of variant 'q8_0': f16 against q8_0",
        "'limit' of set 'docs': 6 against 3",
        "seed",
    ):
        assert line in str(refusal.value)


def test_the_same_model_may_lie_at_another_path_and_run_on_another_device(two, merged, tiny_model):
    for file in (two.path / "manifest.json", two.path / "variants.csv"):
        file.write_text(
            file.read_text().replace(str(tiny_model), "/srv/tiny").replace('": "cpu"', '": "cuda"')
        )
    assert set(merged().manifest["models"]) == {str(tiny_model), "/srv/tiny"}


def test_one_machine_name_is_refused_with_a_cure_that_measures_nothing(one, two, tmp_path):
    with pytest.raises(InputError, match="both call their machine 'box'") as refusal:
        merge([str(one.path), str(two.path)], tmp_path / "both")
    cure = str(refusal.value).partition("evalkit merge ")[2].split()[:2]
    both = merge(cure, tmp_path / "both")
    assert set(both.table("speed")["machine"]) == set(both.records("steps")["machine"]) == {"box", "second"}
    assert unpriced(both) == {"second": "offers.second.price"}  # the study's price was the first machine's


def test_a_run_named_after_an_offer_takes_its_price_but_not_its_claims(one, merged):
    claims = {"variant": "q8_0", "capacity": "9/s", "assume": ["quality"]}
    set_study(one, offers=[{"name": "t4", "price": "0.5/hour", **claims}])
    assert [offer.dump() for offer in stored_study(merged("t4")).offers] == [
        {"name": "t4", "price": "0.5/hour"}
    ]


def test_a_merged_run_can_be_made_again_and_merged_with_a_third(merged, two, tmp_path):
    merged("stale")
    three = merge([str(merged().path), f"third={two.path}"], tmp_path / "three")
    assert list(three.manifest["merged"]) == ["box", "other", "third"]
    assert three.table("variants")["machine"].value_counts().to_dict() == {"box": 2, "other": 2, "third": 2}


def test_each_machine_keeps_the_context_that_it_was_timed_with(one, two, merged):
    set_study(one, speed=one.manifest["study"]["speed"] | {"context": 16})
    one.write_records("engines", one.records("engines").assign(context=16, max_context=16))
    both = merged()
    flags = what_if(stored_study(both), both).table.set_index("candidate")["flags"].fillna("")
    assert "are rejected" in flags["q8_0@box"] and "are rejected" not in flags["q8_0@other"]


def test_the_reports_commands_give_the_same_machines_on_the_same_terms(merged, two, tmp_path):
    both = merged()
    amend(both, {"offers.other.price": "7/month"})
    three = merge([str(both.path), f"third={two.path}"], tmp_path / "three")
    amend(three, {"machine.price": "9/month"})
    study, page = stored_study(three), Report(stored_study(three), three).repeat().html
    shutil.rmtree(both.path)

    again = Run(tmp_path / "again")
    steps = BeautifulSoup(page, "html.parser").select("pre")[-1].get_text().replace("RUN", str(again.path))
    for _, name, *words in map(shlex.split, steps.splitlines()):
        merge(words[:-2], words[-1]) if name == "merge" else amend(Run(words[0]), words[2::2])
    assert stored_study(again) == study
    assert [each.price for each in (study.machine, *study.offers)] == ["9/month", "7/month", None]


def test_no_run_is_overwritten_and_only_runs_are_merged(one, two, tiny_model, tmp_path):
    third, pair = copy_of_run(tiny_model, tmp_path / "third"), [str(one.path), f"other={two.path}"]
    before = contents(one, two, third)
    for sources, out, cause in (
        (pair, one.path, "stay as they are"),
        (pair, two.path / "inside", "stay as they are"),
        (pair, third.path, "would be lost"),
        (pair[:1], tmp_path / "new", "two or more"),
        ([pair[0], f"again={one.path}"], tmp_path / "new", "given twice"),
        ([pair[0], str(tmp_path)], tmp_path / "new", "not a run folder"),
    ):
        with pytest.raises(InputError, match=cause):
            merge(sources, out)
    assert contents(one, two, third) == before
