"""What each candidate costs over five years."""

from evalkit.report.charts import Chart, NoChart, Rows, dollars
from evalkit.report.data import ReportData, is_exact, passes_on_trust
from evalkit.report.sections.candidates import cost_row
from evalkit.report.wording import (
    about,
    listed,
    percent,
    price,
    sentences,
    usd,
    when,
)

MOST_BARS = 12


def five_years(data: ReportData) -> Chart:
    years = data.records("five_years")
    if not data.candidates or years.empty or years["usd"].isna().all():
        raise NoChart("No candidate has a price." if data.candidates else "The cost stage has not run.")
    totals = years[years["year"] == years["year"].max()].dropna(subset="usd").set_index("candidate")
    shown = [each.candidate for each in data.candidates if each.candidate in totals.index]
    rows, totals = [], totals.loc[shown]
    for name, total in totals.head(MOST_BARS).sort_values("usd", kind="stable").iterrows():
        rows.append(cost_row(data, data.candidate(name), total["usd"], total["usd_low"], total["usd_high"]))
    least, most = data.study.growth
    growth = "steady traffic"
    if most:
        growth = f"traffic growing {percent(least) + ' to ' if least != most else ''}{percent(most)} a year"
    passing = totals.loc[[name for name in shown if data.candidate(name).verdict == "pass"]]
    lead = next((passing if len(passing) else totals).sort_values("usd", kind="stable").itertuples())
    kind = (
        "costs the least of those that pass" if len(passing) else "costs the least, but is not known to pass"
    )
    leader = data.candidate(lead.Index)
    kind += when(passes_on_trust(leader), ", but only on trust")
    replaced = totals[totals["usd"] > totals["usd_without_replacement"]]
    sentence = sentences(
        f"Over five years, at today's prices and with {growth}, {lead.Index} {kind}:",
        f"{price(lead.usd, lead.usd_low, lead.usd_high, is_exact(leader))}.",
        *(
            f"{name} includes a replacement, and would be about {usd(about(less))} without one."
            for name, less in replaced["usd_without_replacement"].head(1).items()
        ),
        when(any(row.faint for row in rows), "Pale bars fail a gate."),
        when(shown[MOST_BARS:], f"Not drawn: {listed(shown[MOST_BARS:])}."),
    )
    return Chart("Cost over five years", sentence, [Rows(dollars("Cost over five years (dollars)"), rows)])
