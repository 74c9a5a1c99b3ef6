"""Taking a stage's steps as its notebook does, without the seconds that a kernel takes to start."""

import socket

import evalkit
from evalkit.run import Run
from evalkit.study import build_study

STEPS = {
    "quantize": "fetch convert build",
    "quality": "score_reference score_variants compare judge",
    "speed": "plan measure summarize",
    "cost": "decide",
}
DOCS = {"name": "docs", "kind": "text", "path": "builtin:python-docs", "window": 128, "limit": 6}


def take(folder, stages, file=None, **study):
    """The study is a `file`, or else the keys."""
    for name in stages.split():
        stage = evalkit.open_stage(name, file or build_study(study), folder)
        for step in STEPS[name].split():
            getattr(stage, step)()
    return Run(folder)


def edit_table(run, name, table):
    """As if it had been measured so. `write_table` would withdraw the decision that was made without it."""
    table.to_csv(run.path / f"{name}.csv", index=False)


def figure(table, column="value", **where):
    """The one cell that the other columns pick out."""
    for key, wanted in where.items():
        table = table[table[key] == wanted]
    assert len(table) == 1, f"{len(table)} rows for {where}"
    return table.iloc[0][column]


def notes(run, stage=None):
    return " ".join(note.text for note in run.notes(stage))


def unused_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
