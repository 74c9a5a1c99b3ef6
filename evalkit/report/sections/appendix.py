"""How the figures were made, what was assumed, what they were made from, and how to make them again."""

from pathlib import PurePath

from markupsafe import Markup

from evalkit.core.units import show_bytes, show_duration, show_number
from evalkit.report.data import ReportData
from evalkit.report.markup import NOTHING, Cell, Line, bullets, paragraph, part, table, titled
from evalkit.report.sections.first_screen import REPLICA
from evalkit.report.sections.key_figures import hardware_words
from evalkit.report.sections.workload import describe_workload
from evalkit.report.wording import (
    capital,
    counted,
    duration,
    known,
    listed,
    percent,
    sentences,
    text_of,
    time_name,
    when,
)
from evalkit.runtimes.runtime import runtime_named
from evalkit.study.sets import all_metrics, metric_of

_HASH_DIGITS = 12
_EVIDENCE = {
    "measured": "“Measured” was run and recorded.",
    "simulated": "“Simulated” replays the traffic on speeds that were measured on that machine.",
    "declared": "“Declared” was given in the study.",
    "estimated": "“Estimated” is projected onto hardware that was not run on, and is never recommended.",
}


def stage_notes(data: ReportData, stage: str) -> Markup:
    return bullets((note.text for note in data.notes(stage)), quiet=True)


def prices(data: ReportData) -> Markup:
    offers: dict[str, list[str]] = {}
    for each in (each for each in data.candidates if each.price_basis):
        offers.setdefault(
            each.offer, [each.price_basis, each.price_source or "the study", each.price_date or "undated"]
        )
    lines = [[offer, *cells] for offer, cells in offers.items()]
    return table(["Offer", "Basis", "Source of the price", "Date"], lines, words=4)


def _terms(entries: dict[str, str]) -> Markup:
    given = [(name, text) for name, text in entries.items() if text]
    return part("terms", given) if given else NOTHING


def method(data: ReportData) -> Markup:
    evidence, gated = {each.evidence for each in data.candidates}, {gate.metric for gate in data.study.gates}
    entries = {}
    if len(data.quality):
        entries["Quality"] = sentences(
            f"Each variant was scored on the same items as {data.study.reference}, and compared with it item "
            "by item. A gate passes if the whole interval is within it, fails if none of it is, and is "
            "otherwise inconclusive.",
            *dict.fromkeys(metric.meaning for name, metric in all_metrics().items() if name in gated),
        )
    if len(data.speed):
        entries["Speed"] = (
            f"Each variant had about {show_duration(data.study.speed.budget_s)} of timing, with the warm-up "
            "left out. Latency counts from the moment that a request was due, so it includes queueing. "
            "p95 is the time that 95% of requests keep within."
        )
    if "simulated" in evidence:
        entries["Replicas"] = (
            f"{REPLICA} The traffic is replayed through a simulation that is "
            "fitted to the timings, to find the fewest that carry the peak and meet any latency target."
        )
    if "estimated" in evidence:
        entries["Estimates"] = (
            "A step's time is worked out from the model's shape and the hardware's bandwidth and compute, and the "
            "traffic is replayed through those steps. On GPUs they are fitted to published results, and the range "
            "holds about 9 in 10 of those that the fit had not seen. Each candidate says where it lies outside them."
        )
    if evidence:
        entries["Cost"] = (
            "A candidate is a variant on an offer. Idle time that is billed counts, and only successful "
            "requests do. The gates apply in the order quality, failed requests, memory, latency and "
            "availability, and the cheapest candidate that passes them all wins."
        )
    entries["Evidence"] = sentences(*(text for kind, text in _EVIDENCE.items() if kind in evidence))
    if len(data.quality) or len(data.speed):
        entries["Intervals"] = (
            "They are 95% intervals, or wider where a note says so. "
            "A range of cost comes from the two ends of the speed's."
        )
    return _terms(entries)


def assumptions(data: ReportData) -> Markup:
    study, wanted = data.study, data.study.availability
    trusted = (each for each in data.candidates if each.on_trust)
    routing = "in turn" if study.routing == "round_robin" else "at random"
    sizing = f"A replica is at most {percent(study.max_utilization)} busy at the peak. Requests go to them {routing}."
    targets = [f"{time_name(metric)} within {duration(ms)}" for metric, ms in data.targets_ms.items()]
    entries = {
        "Quality gates": [
            f"{metric_of(gate.metric).label} on {gate.set} {gate.rule}" for gate in study.gates
        ],
        "Latency targets": targets or ["no target was set"],
        "Failed requests": [
            when(
                "errors" in data.run.table("cost"),  # an older folder was decided without this gate
                f"at most {show_number(100 * study.slo.error_rate)}% may fail or be rejected",
            )
        ],
        "Availability": [
            when(wanted.spares, counted(wanted.spares, "spare machine")),
            when(
                wanted.after_failure,
                f"{percent(wanted.after_failure or 0)} of the peak with one machine down",
            ),
            when(wanted.recovery_s, f"recovery within {show_duration(wanted.recovery_s or 0)}"),
        ],
        "Hosted APIs": [when(study.self_hosted_only, "ruled out, since the data may not leave")],
        "Taken on trust": [f"the {listed(each.on_trust)} of {each.candidate}" for each in trusted],
    }
    worded = {
        name: f"{capital('; '.join(filter(None, parts)))}." for name, parts in entries.items() if any(parts)
    }
    return NOTHING.join(
        [
            _terms(
                {"Traffic": describe_workload(data)}
                | worded
                | {"Sizing": sentences(when(not data.bulk, sizing), "A month is 730 hours.")}
            ),
            titled("Prices", prices(data)),
            titled("Defaults that were used", bullets(data.info.defaults)),
        ]
    )


def _short(sha256: str | None) -> str:
    return (sha256 or "")[:_HASH_DIGITS]


def _variants(data: ReportData) -> Markup:
    lines = []
    for each in data.labelled(data.variants).itertuples():
        device, types = (text_of(getattr(each, name, "")) for name in ("device", "tensor_types"))
        bits = f"{show_number(each.bits_per_weight)} bits a weight" if known(each.bits_per_weight) else ""
        cells = [
            Cell(
                each.label,
                text_of(each.model) if data.variants["model"].nunique() > 1 else "",
                data.hue(each.variant),
            ),
            Cell(text_of(each.runtime), when(device and not runtime_named(each.runtime).remote, device)),
            Cell(text_of(each.precision), when("," in types, types)),
            Cell(show_bytes(each.size_bytes), bits) if known(each.size_bytes) else "",
            _short(data.info.variant(each.variant, each.machine).sha256),
        ]
        lines.append(
            Line(
                cells,
                ""
                if each.status == "ok"
                else f"{each.status.title()}: {data.worded(each.error, on_data=False)}",
            )
        )
    return table(["Variant", "Runtime", "Precision", "Size", "SHA-256"], lines, 3)


def _builds(data: ReportData, machine: str) -> list[str]:
    """What each runtime was built to use, and where each variant's layers really ran."""
    engines = data.records("engines")
    if "placement" not in engines:
        return []
    own = engines[engines["machine"] == machine].dropna(subset="placement")
    features = own.groupby("runtime")["build_features"].first().items()
    places = own.groupby("placement")["variant"].agg(", ".join).items()
    return [f"The build of {runtime} uses {used.replace(' ', ', ')}" for runtime, used in features] + [
        f"Placement of {variants}: {place}" for place, variants in places
    ]


def materials(data: ReportData) -> Markup:
    manifest, models, machines = data.info, [], {}
    for name, model in manifest.models.items():
        parameters = f"{show_number(model.shape['parameters'] / 1e6)}M"
        models.append([name, parameters, _short(model.commit), _short(model.sha256)])
    sources = [
        [
            spec.name,
            spec.kind,
            PurePath(spec.path).name if spec.path.startswith("/") else spec.path,
            _short(entry.sha256),
        ]
        for spec in data.study.sets
        if (entry := manifest.data.get(spec.name))
    ]
    if log := data.study.workload.log:
        sources.append(["traffic", "request log", PurePath(log).name, _short(manifest.traffic.sha256)])
    for name, hardware in manifest.hardware.items():
        versions = ", ".join(
            f"{package} {version}" for package, version in manifest.versions.get(name, {}).items()
        )
        sets = ", ".join(hardware.instruction_sets)
        parts = (
            f"{hardware.cpu}{sets and f' ({sets})'}, {hardware_words(hardware)}",
            hardware.system,
            versions,
            *_builds(data, name),
        )
        machines[name] = sentences(*(f"{text}." for text in parts if text))
    return NOTHING.join(
        [
            titled(
                "Variants", _variants(data), stage_notes(data, "quantize") if len(data.variants) else NOTHING
            ),
            titled("Models", table(["Model", "Parameters", "Commit", "SHA-256"], models)),
            titled("Data", table(["Set", "Kind", "Source", "SHA-256"], sources, 3)),
            titled("Machines", _terms(machines)),
        ]
    )


def repeat(data: ReportData) -> Markup:
    manifest = data.info
    by_hand = (manifest.merged or {}) if manifest.cluster is None else {}
    steps = {f"On {machine}:": [origin.command or ""] for machine, origin in by_hand.items()}
    steps = steps or {"": [manifest.command or ""]}
    then = "with those runs' folders under the names here" if by_hand else "where RUN is that run's folder"
    steps[f"Then, {then}:"] = manifest.afterwards
    commands = {where: texts for where, texts in steps.items() if any(texts)}
    if not commands:
        return NOTHING
    shown = {where: list(map(data.command, texts)) for where, texts in commands.items()}
    closing = sentences(
        when(
            shown != commands,
            "Settings that hold texts are left out here, and kept in the run's manifest.json.",
        ),
        "To try other prices, gates or traffic without measuring again, use evalkit decide with --set.",
    )
    blocks = (paragraph(where) + part("command", "\n".join(texts)) for where, texts in shown.items())
    return NOTHING.join(blocks) + paragraph(closing, quiet=True)
