import numpy as np
import pandas as pd
import pytest

from evalkit.core.errors import InputError
from evalkit.inputs.sets import load_set, read_corpus, scoring_order
from evalkit.study import SetSpec

COLOURS = ["red", "green", "blue"]
SUMS = [{"prompt": f"{n} + 1 =", "reference": n + 1} for n in range(30)]


def questions(*answers, choices=COLOURS):
    return [
        {"question": f"Q{at}?", "choices": choices, "answer": answer} for at, answer in enumerate(answers)
    ]


def parquet(rows):
    return pd.DataFrame(rows).to_parquet()


@pytest.mark.parametrize(
    ("kind", "name", "items", "groups"),
    [
        ("choice", "arc_easy_test.jsonl", 2376, 2376),
        ("choice", "arc_easy_dev_native_sample.jsonl", 5, 5),
        ("generate", "gsm8k_test.jsonl", 1319, 1319),
        ("generate", "xquad.en.json", 1190, 240),
        ("generate", "scitldr_a_test.jsonl", 618, 618),
        ("generate", "openai_evals_pattern_identification.jsonl", 250, 250),
        ("classify", "banking77_test.csv", 3080, 3080),
        ("classify", "sst2_dev.tsv", 872, 872),
        ("similarity", "stsb-en-test.csv", 1379, 1379),
        ("retrieval", "beir_dbpedia_subset", 40, 40),
    ],
)
def test_public_sets_load_as_they_are(shared_data, kind, name, items, groups):
    loaded = load_set(SetSpec(kind=kind, path=str(shared_data / "sets" / name)), 0)
    assert loaded.labelled
    assert loaded.total == len({item.id for item in loaded.items}) == items
    assert len({item.group for item in loaded.items}) == groups


def test_wikitext_reads_the_same_raw_and_as_the_hub_stores_it(shared_data, load):
    raw = (shared_data / "sets" / "wiki.test.raw").read_bytes().decode()
    rows = [{"text": line + "\n" if line.strip() else ""} for line in raw.split("\n")[:-1]]
    assert load("text", raw).text == load("text", parquet(rows)).text == raw[:-1]


@pytest.mark.parametrize(
    "saved",
    [
        "One, two.\r\n\r\nThree.\r\n",
        'id,Text\n1,"One, two."\n2,Three.\n',
        [{"body": "One, two."}, {"body": "Three."}],
    ],
)
def test_a_text_may_be_plain_or_a_column(load, saved):
    loaded = load("text", saved)
    assert loaded.text == "One, two.\n\nThree."
    assert [item.text for item in loaded.items] == ["One, two.", "Three."]


@pytest.mark.parametrize("text", ["[[Link]] to a page", "#" * 80 + "\nA heading"])
def test_markup_is_plain_text(load, text):
    assert load("text", text).text == text


@pytest.mark.parametrize(
    ("saved", "settings"),
    [
        (questions(0, 2), {}),
        (questions(1, 3), {}),
        (questions("A", " (c)"), {}),
        (questions("Red", "blue"), {}),
        ("Question,A,B,C,D,Answer\nQ0?,red,green,blue,,A\nQ1?,red,green,blue,,C\n", {}),
        ("question,choice1,choice2,choice3,label\nQ0?,red,green,blue,0\nQ1?,red,green,blue,2\n", {}),
        ("Q0?,red,green,blue,A\nQ1?,red,green,blue,C\n", {}),
        ("question;options;correct\nQ0?;red | green | blue;red\nQ1?;red|green|blue;blue\n", {}),
        (pd.DataFrame(questions(0, 2)).to_csv(), {}),
        (questions("A", "C", choices={"B": "green", "A": "red", "C": "blue"}), {}),
        (
            parquet([
                {"question": "Q0?", "choices": {"text": COLOURS, "label": list("ABC")}, "answerKey": "A"},
                {"question": "Q1?", "choices": {"text": COLOURS, "label": list("123")}, "answerKey": "3"},
            ]),
            {},
        ),
        (
            "Frage,x,y,z,Lösung\nQ0?,red,green,blue,a\nQ1?,red,green,blue,c\n",
            {"columns": {"question": "Frage", "choices": "x, y, z", "answer": "Lösung"}},
        ),
    ],
    ids=range(12),
)  # fmt: skip
def test_every_layout_of_a_choice_set_gives_the_same_items(load, saved, settings):
    items = load("choice", saved, **settings).items
    assert [(item.prompt, list(item.choices), item.answer) for item in items] == [
        ("Question: Q0?\nAnswer:", COLOURS, 0),
        ("Question: Q1?\nAnswer:", COLOURS, 2),
    ]


def test_counting_from_0_or_1_is_never_guessed(load):
    with pytest.raises(InputError, match=r"index from 0 or an index from 1.*answer_base"):
        load("choice", questions(1, 2))
    assert [item.answer for item in load("choice", questions(1, 2), answer_base=0).items] == [1, 2]
    assert [item.answer for item in load("choice", questions(1, 2), answer_base=1).items] == [0, 1]


@pytest.mark.parametrize(
    ("kind", "saved", "settings", "cause"),
    [
        ("choice", questions(0, 1, choices=["1", "0"]), {}, "a choice's text or an index from 0"),
        ("choice", questions(0, 0, 3), {}, "line 3, column 'answer': '3' names none of the 3 choices"),
        ("choice", questions(0, 1), {"answer_base": 1}, "line 1.*which 'answer_base' asks for"),
        ("choice", "question,A,B,C,answer\nWhy?,x,,z,C\n", {}, "line 2.*none of them empty"),
        ("choice", "question,choices,anwser\nWhy?,x|y,x\n", {}, "columns: {answer: anwser}"),
        ("classify", "text,true_label\nhi,x\n", {}, "columns: {label: true_label}"),
        ("classify", "text,label\nhi,Spam\nho,spam\n", {}, "'Spam' and 'spam' read the same"),
        ("classify", "text,label\nhi,card lost\nho,ｃard  lost.\n", {}, "read the same"),
        ("classify", "text,label\nhi,0\nho,1\n", {"labels": {"neg": "bad"}}, "'labels' has 'neg'"),
        ("classify", "ham,Hello.\nspam,Win now!\nham,See you.\n", {}, "give their positions"),
        ("classify", [{"text": "hi", "labels": ["a", "b"]}], {}, "several values"),
        ("classify", "text,label\nhi,x\n", {"columns": {"label": "lable"}}, "Did you mean 'label'"),
        ("classify", "text,label\nhi,x\n", {"columns": {"lable": "label"}}, "no column 'lable' to map"),
        ("generate", "foo,bar\nWhy?,So.\n", {}, "needs a column 'prompt', but has foo, bar"),
        ("generate", SUMS, {"template": "{promt}"}, "uses {promt}.*Did you mean 'prompt'"),
        ("generate", SUMS, {"template": '{prompt} as {"sum": 1}'}, "literal brace twice"),
        ("generate", SUMS, {"template": "{prompt.__class__}"}, "no such column"),
        ("generate", SUMS, {"template": "Add."}, "uses no column"),
        ("generate", SUMS, {"few_shot": 30}, "leaves none"),
        ("generate", "prompt\nWhy?\nHow?\n", {"few_shot": 1}, "needs labels"),
        ("generate", [{"messages": [{"role": "user"}]}], {}, "each message needs"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_set_that_could_be_misread_is_refused(load, kind, saved, settings, cause):
    with pytest.raises(InputError, match=cause):
        load(kind, saved, **settings)


def test_words_that_look_like_values_stay_text(load):
    loaded = load("classify", "text,label\nNA,no\n007,None\nnull,007\n")
    assert [(item.text, item.label) for item in loaded.items] == [
        ("NA", "no"),
        ("007", "None"),
        ("null", "007"),
    ]


def test_an_accent_is_the_same_label_as_one_character_or_two(load):
    assert list(load("classify", "text,label\na,caf\xe9\nb,cafe\u0301\n").labels) == ["caf\xe9"]


def test_incomplete_rows_are_dropped_and_counted(load):
    loaded = load("classify", "text,label\na,x\n,x\nb,\nc,y\n")
    assert [item.id for item in loaded.items] == ["1", "4"]
    assert loaded.notes == [
        "Dropped 1 row with a needed cell empty (line 3).",
        "Dropped 1 row with no label (line 4).",
    ]


@pytest.mark.parametrize("saved", ["text,team\nhi,x\n", "text,label,team\nhi,-1,x\n"])
def test_an_unlabelled_set_names_its_unused_columns(load, saved):
    loaded = load("classify", saved)
    assert not loaded.labelled
    assert "unused columns (team)" in loaded.notes[0]


def test_labels_cover_the_whole_file_whatever_the_limit(load):
    loaded = load(
        "classify",
        "text,label\na,card_lost\nb,1\n",
        limit=1,
        labels={"1": "one"},
        template="{labels}: {text}",
    )
    assert loaded.labels == {"1": "one", "card_lost": "card lost"}
    assert [item.prompt for item in loaded.items] == ["one, card lost: a"]


def test_a_template_may_use_any_column(load):
    rows = [{"Source Text": ["Un.", "Deux."], "meta": {"to": "English"}, "target": ["One. Two.", "1. 2."]}]
    (item,) = load("generate", rows, template="Into {meta.to} {{sic}}: {Source Text}").items
    assert (item.prompt, item.references) == ("Into English {sic}: Un. Deux.", ("One. Two.", "1. 2."))


def test_a_conversation_ends_before_the_answer_that_it_holds(load):
    turns = [
        {"role": role, "content": text}
        for role, text in [("system", "Old."), ("user", "Hi"), ("assistant", "Yo")]
    ]
    (item,) = load("generate", [{"messages": turns}], system="New.").items
    assert item.messages == ({"role": "system", "content": "New."}, turns[1])
    assert item.references == ("Yo",)


def test_an_object_as_the_reference_is_json_text(load):
    assert load("generate", [{"prompt": "Go", "reference": {"Text": 1}}]).items[0].references == (
        '{"Text": 1}',
    )


@pytest.mark.parametrize(
    "wrap", [lambda texts: texts, lambda texts: {"text": texts, "start": np.int32([1, 2])}]
)
def test_lists_read_the_same_once_pandas_has_saved_them_from_parquet_as_csv(load, wrap):
    answers = ["it's [a] 'b' 'c'", "array(x])"]
    turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Who?"}]
    row = {"messages": np.array(turns), "answers": wrap(np.array(answers, object))}
    (item,) = load("generate", pd.DataFrame([row]).to_csv()).items
    assert (list(item.messages), list(item.references)) == (turns, answers)


def test_own_ids_and_groups_are_kept(load):
    loaded = load(
        "classify",
        "key,who,text,label\nk1,ann,a,x\nk2,bo,b,y\nk3,ann,c,y\n",
        columns={"id": "key", "group": "who"},
    )
    assert [(item.id, item.group) for item in loaded.items] == [("k1", "k1"), ("k2", "k2"), ("k3", "k1")]


def test_repeated_ids_give_way_to_row_numbers(load):
    loaded = load("classify", "id,text,label\nk,a,x\nk,b,y\n")
    assert [item.id for item in loaded.items] == ["1", "2"]
    assert "repeated ('k')" in loaded.notes[0]


def test_raising_the_limit_keeps_items_and_examples(load):
    few, many = (load("generate", SUMS, order="shuffle", few_shot=3, limit=limit) for limit in (5, 100))
    assert few.items == many.items[:5]
    assert few.total == len(many.items) == 27
    examples = {message["content"] for message in many.items[0].messages[:-1:2]}
    assert len(examples) == 3
    assert not examples & {item.messages[-1]["content"] for item in many.items}


def test_examples_and_system_text_come_before_the_question(load):
    rows = [*questions("A", "B"), questions("A", "B")[1]]
    (item,) = load("choice", rows, few_shot=1, system="Be right.").items
    assert item.prompt == "Be right.\n\nQuestion: Q1?\nAnswer: green\n\nQuestion: Q0?\nAnswer:"


def test_the_shuffle_follows_the_seed_and_is_the_one_that_sets_use(load):
    loaded = load("generate", SUMS, seed=1, order="shuffle", limit=10)
    assert [int(item.id) - 1 for item in loaded.items] == scoring_order(30, loaded.spec, 1)
    assert scoring_order(30, loaded.spec, 1) != scoring_order(30, loaded.spec, 2)


def test_retrieval_keeps_the_whole_corpus_and_counts_what_does_not_match(save):
    save(
        [{"_id": "007", "title": "Bond", "text": "A spy."}, {"_id": 8, "text": "Eight."}], "beir/corpus.jsonl"
    )
    queries = save([{"_id": name, "text": f"{name}?"} for name in "abc"], "beir/queries.jsonl")
    save("query-id\tcorpus-id\tscore\na\t007\t2\na\t8\t0\nb\t8\t1\nb\t9\t1\n", "beir/qrels/test.tsv")
    loaded = load_set(SetSpec(kind="retrieval", path=str(queries.parent), order="file", limit=1), 0)
    assert loaded.corpus == {"007": "Bond A spy.", "8": "Eight."}
    assert (loaded.total, [item.relevant for item in loaded.items]) == (2, [{"007": 2}])
    assert [note[-2] for note in loaded.notes] == ["1", "1"]
    with pytest.raises(InputError, match="maps text to 'abstract', but there is no such column"):
        load_set(loaded.spec.model_copy(update={"columns": {"text": "abstract"}}), 0)
    save("query-id\tcorpus-id\tscore\na\t7\t2\n", "beir/qrels/test.tsv")
    with pytest.raises(InputError, match="ids match"):
        load_set(loaded.spec, 0)


def test_the_built_in_text_is_long_and_never_repeats():
    paragraphs = read_corpus("builtin:python-docs").split("\n\n")
    assert len(set(paragraphs)) == len(paragraphs)
    assert sum(map(len, paragraphs)) > 100_000


def test_the_built_in_choice_set_is_balanced_and_says_who_wrote_it():
    loaded = load_set(SetSpec(kind="choice", path="builtin:support-triage"), 0)
    assert sorted(item.answer for item in loaded.items) == sorted([0, 1, 2, 3] * 10)
    assert "model-written and model-labelled" in loaded.notes[0]


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("builtin:python-doc", "Did you mean 'builtin:python-docs'"),
        ("builtin:support-triage", "is a choice set"),
    ],
)
def test_a_wrong_built_in_is_named(path, cause):
    with pytest.raises(InputError, match=cause):
        read_corpus(path)
