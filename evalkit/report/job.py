"""The workload in words, with where each of its figures came from."""

from collections.abc import Collection

from evalkit.core.units import show_duration
from evalkit.report.facts import Facts
from evalkit.report.wording import capital, compact, counted, known, listed, rate, sentences, when


def workload(facts: Facts) -> str:
    traffic, bulk = facts.decision.get("traffic"), facts.study.workload.bulk
    if not traffic:
        return ""
    if bulk:
        every = "month" if 700 <= bulk.every_s / 3600 <= 750 else _period(bulk.every_s)
        load = f"{compact(bulk.items * traffic['scale'], 3)} items within {_period(bulk.deadline_s, 1)}, every {every}"
    else:
        hours = facts.study.workload.hours_per_week
        usual_rps = traffic["mean_rps"] * 168 / hours
        load = rate(usual_rps)
        if traffic["peak_rps"] > 1.005 * usual_rps:
            peak = rate(traffic["peak_rps"])
            peak = peak.split()[0] if peak.split()[-1] == load.split()[-1] else peak
            load += f" ({peak} at the peak)"
        load += when(hours < 168, f" for {hours:g} hours a week")
    if not known(traffic["input_tokens_mean"]):
        return load
    sizes = f"{traffic['input_tokens_mean']:,.0f} tokens in"
    if traffic["output_tokens_mean"]:
        sizes += f" and {traffic['output_tokens_mean']:,.0f} out"
    varied = traffic["kind"] == "log" or facts.study.workload.prompts
    return f"{load}, with {sizes}{when(varied, ' on average')}"


def _period(seconds: float, least: int = 2) -> str:
    """`least` is the smallest count that is written out: every week, but within 1 week."""
    for name, size in (("week", 604_800), ("day", 86_400), ("hour", 3600)):
        if seconds % size == 0:
            return counted(seconds // size, name) if seconds // size >= least else name
    return show_duration(seconds)


def sources(facts: Facts) -> str:
    """Figures with one source are named together. An older folder records none."""
    names = {
        "rate": "volume" if facts.bulk else "rate",
        "input_tokens": "tokens in",
        "output_tokens": "tokens out",
    }
    by_source: dict[str, list[str]] = {}
    for figure, source in (facts.decision.get("traffic", {}).get("sources") or {}).items():
        by_source.setdefault(source, []).append(names.get(figure, figure))
    told = sentences(*(f"{capital(listed(figures))}: {source}." for source, figures in by_source.items()))
    return told.replace("in and tokens out:", "in and out:")


def job(facts: Facts, model: str | None = None, said: Collection[str] = ()) -> str:
    """With how a log became a month, unless that is `said` nearby."""
    if not (load := workload(facts)):
        return ""
    served = f"{model.rstrip('/').rpartition('/')[2]} at {load}" if model else load
    assumed = (text for text in facts.decision["traffic"].get("assumed") or [] if text not in said)
    return sentences(f"{served}.", sources(facts), *assumed)
