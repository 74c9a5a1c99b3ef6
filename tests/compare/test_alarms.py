"""False alarms and power, by seeded simulation."""

import numpy as np
import pandas as pd
import pytest

from evalkit.study import stored_study
from evalkit.workflows.compare import check_against, compare_runs
from tests.compare.folders import TEXT, noisy, steady, write_quality, write_run, write_speed

pytestmark = pytest.mark.slow

FOUR = ["f16", "q8_0", "q4_k_m", "q4_0"]


def nights(folder, measure, baselines, each, **keys):
    """For each night: whether it was measured again, and whether it raised the alarm."""
    old, new = (write_run(folder / name, **keys) for name in ("old", "new"))
    study, outcomes = stored_study(old), []
    for _ in range(baselines):
        measure(old, study, is_baseline=True)
        for _ in range(each):
            measure(new, study, is_baseline=False)
            repeats = []

            def repeat(stages, repeats=repeats):
                repeats.append(stages)
                measure(new, study, is_baseline=False)

            found = check_against(old, new, ["quality", "speed"], repeat)
            outcomes.append((bool(repeats), bool(found.regressions)))
    return np.sum(outcomes, axis=0)


def timing(pace, seed, **noise):
    random = np.random.default_rng(seed)
    return lambda run, study, is_baseline: write_speed(
        run, study, noisy(random, 1 if is_baseline else pace, **noise)
    )


def test_an_unchanged_study_on_a_noisy_machine_raises_no_alarm(tmp_path):
    suspected, raised = nights(tmp_path, timing(1, seed=1), 5, 10, variants=FOUR)
    assert raised == 0
    assert suspected < 10


def test_half_the_speed_on_a_noisy_machine_raises_it_every_time(tmp_path):
    assert nights(tmp_path, timing(0.5, seed=2), 15, 1)[1] == 15


def test_a_tenth_less_speed_raises_none_however_sure(tmp_path):
    quiet = timing(0.9, seed=3, whole_run=0.01, rounds=0.01, spells=0)
    assert nights(tmp_path, quiet, 5, 1).tolist() == [0, 0]


@pytest.mark.parametrize(
    ("before", "crowding", "steal", "excused"),
    [(0, 0.4, 0, True), (0, 0.07, 0.07, True), (0, 0.05, None, False), (0.4, 0.4, 0, False)],
)
def test_a_busier_machine_excuses_only_the_variant_that_waited(tmp_path, before, crowding, steal, excused):
    old, new = write_run(tmp_path / "old"), write_run(tmp_path / "new", steady(0.5))
    engines = pd.DataFrame({"variant": ["f16", "q8_0"], "machine": stored_study(old).machine.name})
    old.write_records("engines", engines.assign(crowding=before, steal=0.0))
    new.write_records("engines", engines.assign(crowding=[0, crowding], steal=[0, steal]))
    raised = {change.variant for change in compare_runs(old, new).regressions}
    assert raised == ({"f16"} if excused else {"f16", "q8_0"})


def test_servers_that_answer_differently_each_time_raise_no_alarm(tmp_path):
    random = np.random.default_rng(4)
    served = [{"name": f"s{n}", "endpoint": "http://127.0.0.1:1/v1", "model": "q8_0"} for n in range(4)]
    keys = {"sets": [{"name": "quiz", "kind": "choice", "path": "/quiz.csv", "limit": 100}], "gates": []}

    def measure(run, study, is_baseline):
        write_quality(run, study, random)

    assert nights(tmp_path, measure, 2, 10, variants=served, **keys)[1] == 0


def test_a_swap_of_q8_0_for_q4_0_shows_on_four_windows_of_any_model(tmp_path):
    for seed in range(10):
        old, new = (
            write_run(
                tmp_path / precision,
                seed=seed,
                variants=[{"name": "prod", "precision": precision}],
                sets=[TEXT | {"limit": 4}],
                gates=[],
            )
            for precision in ("q8_0", "q4_0")
        )
        assert "quality" in {change.area for change in compare_runs(old, new).regressions}, seed
