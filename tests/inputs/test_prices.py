import gzip
import json

import pytest

from evalkit.core.errors import InputError
from evalkit.inputs.prices import read_price_list
from evalkit.run import Run
from evalkit.stages import cost
from evalkit.stages.cost.pricing.listings import resolve_offers
from evalkit.study import build_study

LISTED = {
    "a": {"source": "list", "price": "1.204/hour", "ram": "0.5GB", "date": "2024-03-14"},
    "b": {"source": "list", "price": "20/month", "date": "2024-04-02"},
}


@pytest.mark.parametrize(
    "content",
    [
        "id,price,ram,date\na,1.204/hour,0.5GB,2024-03-14\nb,20/month,n/a,2024-04-02\n",
        "ID;Price;RAM;Date\na;1,204/hour;0,5GB;14.03.2024\nb;20/month;-;02.04.2024\n",
        "id\tprice\tram\tdate\na\t1.204/hour\t0,5GB\t3/14/2024\nb\t20/month\t\t4/2/2024\n",
        json.dumps([{"id": name, **listing} for name, listing in LISTED.items()]),
    ],
)
def test_a_price_list_reads_the_same_in_any_locale(save, content):
    assert read_price_list(save(content, "list")).listings == LISTED


def test_litellm_is_told_by_its_content(save):
    packed = gzip.compress(json.dumps({"m": {"input_cost_per_token": 1.5e-7}}).encode())
    assert read_price_list(save(packed, "prices.gz")).listings["m"]["input_price"] == "0.15/Mtok"


def study_of(file, offer):
    return build_study({"workload": {"rate": "1/s"}, "price_lists": [str(file)], "offers": [offer]})


def test_what_was_left_out_is_told_with_the_answer_even_once_the_list_is_gone(save, tmp_path):
    file = save("Quotes\nid,price,memory\n,USD,\na,1/hour,8GB\n,yearly,\n", "ours.csv")
    assert list(read_price_list(file).listings) == ["a"]
    study, run = study_of(file, {"catalog": "a", "capacity": "9/s"}), Run(tmp_path / "run")
    cost.run_stage(study, run)
    file.unlink()
    assert resolve_offers(study, run).notes == [note.text for note in run.notes() if note.warning]
    assert resolve_offers(study, run).notes == [
        "ours.csv: Dropped 1 row above the table (line 1).",
        "ours.csv: Columns that were not read: memory.",
        "ours.csv: Dropped 2 rows with no id (lines 3, 5).",
    ]


@pytest.mark.parametrize(
    "content",
    [
        "InstanceType,vCPUs,Price\ng6.xlarge,4,\n",
        "InstanceType,vCPUs,Price\n g6.xlarge ,4,0\n",
        json.dumps({"g6.xlarge": {"input_cost_per_token": 0}, "b": {"input_cost_per_token": 1e-7}}),
    ],
)
def test_a_listing_with_no_price_is_neither_free_nor_priced_by_another_list(save, content):
    file = save(content, "theirs")
    with pytest.raises(InputError, match=r"theirs lists 'g6\.xlarge' with no price"):
        resolve_offers(study_of(file, "g6.xlarge"))
    (own,) = resolve_offers(study_of(file, {"catalog": "g6.xlarge", "price": "9/month"})).others
    assert own.usd_per_month == 9


@pytest.mark.parametrize("content", ['id,price\na,"1,204/hour"\n', "id;price\na;1,200/month\n"])
def test_a_listed_price_that_may_be_a_thousand_times_another_is_refused(save, content):
    with pytest.raises(InputError, match="decimals or thousands"):
        resolve_offers(study_of(save(content), "a"))
