"""What a notebook opens with: which study it works on, where, and how far that has come."""

from collections.abc import Sequence
from pathlib import Path

from evalkit.core.project import from_project
from evalkit.report.markup import NOTHING, Shown, part
from evalkit.run import Run
from evalkit.study import Study

_MOST_LETTERS = 80  # of an override's value


def _progress(study: Study, run: Run) -> list[tuple[str, bool]]:
    built = (run.table("variants")["status"] == "ok").sum()
    measuring = {
        f"quantize ({built} of {len(study.variants)} usable)"
        if 0 < built < len(study.variants)
        else "quantize": built,
        "quality": run.has_measured("quality"),
        "speed": run.has_measured("speed"),
    }
    done = (measuring if study.variants else {}) | {"cost": run.decision, "report": run.report.exists()}
    return [(name, bool(state)) for name, state in done.items()]


def _setting(key: str, value: object) -> str:
    text = str(value)
    return f"{key} = {text if len(text) <= _MOST_LETTERS else text[:_MOST_LETTERS] + '…'}"


def study_card(study: Study, run: Run, origin: str = "", remarks: Sequence[str] = ()) -> Shown:
    """`origin` says where a study came from that the notebook did not name."""
    request = run.info.request
    file = from_project(Path(request.study_file)) if request.study_file else ""
    models = dict.fromkeys(variant.model for variant in study.variants if variant.model)
    entries = {
        "Study": ", ".join(filter(None, [file, origin])),
        "Model": ", ".join(from_project(Path(model)) for model in models),
        "Variants": ", ".join(
            variant.name + (" (the reference)" if variant.name == study.reference else "")
            for variant in study.variants
        ),
        "Sets": ", ".join(
            f"{spec.name} ({spec.kind}, {from_project(Path(spec.path))})" for spec in study.sets
        ),
        "Overrides": "; ".join(
            _setting(key, value)
            for key, value in request.overrides.items()
            if key not in ("model", "variants")
        ),
        "Run folder": from_project(run.path),
    }
    terms = [(name, text, "") for name, text in entries.items() if text]
    stages = _progress(study, run)
    body = (
        NOTHING.join(part("problem", remark) for remark in remarks)
        + part("terms", terms)
        + part("stages", stages)
    )
    done = ", ".join(name for name, state in stages if state) or "nothing yet"
    lines = [*remarks, *(f"{name}: {text}" for name, text, _ in terms), f"Done: {done}"]
    return Shown(body, "\n".join(lines), in_report=False)
