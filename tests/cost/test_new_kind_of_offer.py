"""A kind of offer is one file, toy_offer.py, and one line in PRICINGS."""

import jsonschema
import pytest
from pytest import approx

from evalkit.core.errors import InputError
from evalkit.stages import cost
from evalkit.stages.cost.pricing.listings import resolve_offers
from evalkit.study import build_study
from evalkit.study.offers import PRICINGS
from evalkit.study.schema import study_schema
from tests.cost.runs import decided, study_of

HOURLY = {"name": "hourly", "price": "1/hour", "capacity": "10/s"}
AHEAD = {"name": "ahead", "reserved": {"upfront": "$12k", "term": "730 days"}, "capacity": "10/s"}


@pytest.fixture(autouse=True)
def _reserved(monkeypatch):
    monkeypatch.setitem(PRICINGS, "reserved", "tests.cost.toy_offer:Reserved")


def test_it_gets_a_priced_decision(empty):
    cost.run_stage(study_of(offers=[HOURLY, AHEAD], workload={"rate": "10/s"}), empty)
    table, summary = empty.table("cost"), empty.decision
    assert summary["recommended"] == "ahead" and "ahead: It cannot be cancelled." in summary["warnings"]
    assert list(table["price_basis"]) == ["reservation", "rental"]
    assert list(table["usd_per_month"]) == approx([2 * 500, 2 * 730])
    assert list(table["usd_five_years"]) == approx([60 * 1000, 60 * 1460])


def test_it_can_price_the_measured_machine(run):
    rows, _ = decided(run, ["f16", "q8_0"], machine={"reserved": {"upfront": 120}})
    assert rows["q8_0@local"].usd_per_month == approx(10 * rows["q8_0@local"].replicas)


def test_its_keys_are_stored_and_can_be_set():
    study = study_of(offers=[AHEAD])
    assert build_study(study.dump()) == study
    changed = build_study(study.dump(), "offers.ahead.reserved.upfront=6k")
    assert changed.offers[0].dump()["reserved"] == {"upfront": 6000, "term": "63072000.0s"}


def test_it_replaces_the_price_of_a_price_list(tmp_path):
    (prices := tmp_path / "prices.csv").write_text("id,price,vcpus\nbox,1/hour,4\n")
    study = study_of(offers=[AHEAD | {"catalog": "box"}], price_lists=[str(prices)])
    (offer,) = resolve_offers(study).others
    assert (offer.price, offer.vcpus) == (None, 4)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"reserved": {}}, "offers.0.reserved.upfront: this key is required"),
        ({"reserved": {"upfront": 1, "term": "long"}}, "offers.0.reserved.term: "),
        ({"reserved": {"upfront": 1, "terms": "1h"}}, "unknown key 'terms'.*'term'"),
        ({"reserve": {}}, "unknown key 'reserve'.*'reserved'"),
        ({"spot": True}, "ahead: 'spot' does not apply beside 'reserved'"),
        ({"price": "1/hour"}, "ahead: 'price' does not apply beside 'reserved'"),
    ],
)
def test_a_slip_in_its_keys_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        cost.check_offers(study_of(offers=[AHEAD | keys]))


def test_editors_know_its_keys():
    editor = jsonschema.Draft202012Validator(study_schema())
    assert editor.is_valid({"offers": [AHEAD], "machine": {"reserved": {"upfront": 120}}})
    assert not editor.is_valid({"offers": [AHEAD | {"reserved": {"term": "1h"}}]})
    assert not editor.is_valid({"offers": [AHEAD | {"reserve": {}}]})
