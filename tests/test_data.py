import json
import re

import pandas as pd
import pytest

import tracetune as tt
from tracetune.data.answers import parse_answer, worked_reply
from tracetune.data.benchmarks import BENCHMARKS
from tracetune.data.prompts import ask

ROWS = [
    {
        "question": "Is Zürich, Switzerland cold?",
        "answer": "yes",
        "choices": [],
        "subject": "Zürich",
    },
    {"question": "Which is wet?", "answer": "water", "choices": ["sand", "water"], "subject": ""},
    {"question": "What is 6 × 7?", "answer": "042", "choices": [], "subject": "NA"},
]
EXAMPLES = (
    tt.Example("Is Zürich, Switzerland cold?", "yes", subject="Zürich"),
    tt.Example("Which is wet?", "B", ("sand", "water")),
    tt.Example("What is 6 × 7?", "042", subject="NA"),
)


def write(folder, text, name="questions.csv"):
    (folder / name).write_bytes(text.encode())
    return folder / name


def jsonl(folder, questions, name="questions.jsonl"):
    rows = (json.dumps({"question": question, "answer": "yes"}) for question in questions)
    return write(folder, "\n".join(rows), name)


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "tsv", "parquet"])
def test_every_file_format_gives_the_same_questions(suffix, tmp_path):
    path, table = tmp_path / f"questions.{suffix}", pd.DataFrame(ROWS)
    if suffix == "parquet":
        table.to_parquet(path)
    elif "json" in suffix:
        table.to_json(path, orient="records", lines=suffix == "jsonl")
    else:
        table.to_csv(path, sep="," if suffix == "csv" else "\t")
    assert tt.load_questions(path).examples == EXAMPLES


def test_a_file_as_a_spreadsheet_saves_it(tmp_path):
    text = (
        "\ufeffMy questions;;;\r\n\r\n Question ;ANSWER;Choices;Subject\r\n"
        "Is Zürich, Switzerland cold?;TRUE;;Zürich\r\n;;;\r\n"
        "Which is wet?;(b);sand | water;\r\nWhat is 6 × 7?;042;;NA\r\n"
    )
    assert tt.load_questions(write(tmp_path, text)).examples == EXAMPLES


def test_a_file_as_a_person_types_it(tmp_path):
    text = (
        'question, answer, choices, subject\n"Is\xa0Zürich, Switzerland cold?", Yes., , Zürich\n'
        "Which is wet?, Water., \"['sand', 'water']\"\nWhat is 6 × 7?, 042, , NA"
    )
    assert tt.load_questions(write(tmp_path, text)).examples == EXAMPLES


def test_a_pair_keeps_its_spaces(tmp_path):
    path = write(tmp_path, "prompt,counterfactual,target\nA is ,B is, x\n")
    assert tt.holds_pairs(path)
    assert tt.load_pairs(path) == [tt.Pair("A is ", "B is", " x")]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("q.csv", "question,answer,choices\nWhich?,1,x|y\n", "line 2: .*count from 0 or from 1"),
        ("q.csv", "question,answer,choices\nWhich?,z,x|y\n", "not among the choices"),
        ("q.csv", "question,answer,choices\nWhich?,a,b|a\n", "both a letter and the text"),
        ("q.csv", 'question,answer,choices\nWhich?,x,"x, y"\n', "separated by |"),
        ("q.csv", "question,answer,choices\nWhich?,x,['x' 'y']\n", "Give 2 to 26"),
        ("q.csv", "question,answer\nOne?,1\nTwo?,0\n", "all 0 or 1"),
        ("q.csv", "question,answer,options\nOne?,A,x|y\nTwo?,B,x|y\n", "no `choices`"),
        ("q.tsv", 'question\tanswer\n"One?\tyes\nTwo?\tno\n', "Check its quotes"),
        ("q.csv", "question,answer\nOne, two?,yes\n", "line 2 has 3 cells"),
        ("q.csv", 'question,answer\n"One?,yes\nTwo?,no\n', "Check its quotes"),
        ("q.csv", "question,answer\nOne?,yes\nTwo?,\n", "line 3: it has no `answer`"),
        ("q.csv", "query,reply\nOne?,yes\n", "no header line"),
        ("q.csv", "", "has no rows"),
        ("q.jsonl", '{"question": "One?", "answer": true}\n{"quest', "line 2 is not valid JSON"),
        ("q.json", '["One?"]', "row 1: expected an object"),
        ("q.parquet", "PAR1", "not a whole Parquet file"),
        ("q.xlsx", "", "must end in"),
        ("q.jsonl", '{"sentence": "_ ran", "option1": "A", "option2": "B"}', "unlabelled"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(name, text, message, tmp_path):
    with pytest.raises(tt.InputError, match=message):
        tt.load_questions(write(tmp_path, text, name))


def test_what_the_test_split_also_has_is_left_out_and_reported(tmp_path):
    train = jsonl(tmp_path, ["Is 1+2 odd?", "is it  SHARED", "Is 1-2 odd?"], "train.jsonl")
    test = jsonl(tmp_path, ["Is it shared?", "Can a dolphin drown?", "Is 12 odd?"], "test.jsonl")
    questions = tt.load_questions(train, "train", test=test)
    assert [example.question for example in questions.examples] == ["Is 1+2 odd?", "Is 1-2 odd?"]
    assert questions.shots == tt.load_questions(train, "test", test=test).shots
    assert not any("dolphin" in shot.question for shot in questions.shots)
    assert [re.search(r"out (.*) that", note)[1] for note in questions.notes] == [
        "1 training questions",
        "1 worked examples",
    ]
    assert (
        tt.load_questions(train, "train", avoid=[tt.load_questions(test)]).examples
        == questions.examples
    )


def test_holding_out_splits_a_file_whatever_its_order(tmp_path):
    asked = [f"Is {number} odd?" for number in range(20)]
    path = jsonl(tmp_path, asked)
    train, test = (tt.load_questions(path, split, hold_out=0.25) for split in ("train", "test"))
    assert (len(train.examples), len(test.examples)) == (15, 5)
    assert {example.question for example in train.examples + test.examples} == set(asked)
    assert (
        tt.load_questions(jsonl(tmp_path, asked[::-1]), hold_out=0.25).examples
        == test.examples[::-1]
    )


@pytest.mark.parametrize("topic", ["countries", "animals", "elements"])
def test_built_in_subjects_stay_in_one_split(topic):
    train, test = tt.load_questions(topic, "train"), tt.load_questions(topic, "test")
    parts = [{e.subject for e in part} for part in (train.examples, test.examples, test.shots)]
    assert len(set.union(*parts)) == sum(map(len, parts))
    assert len(test.examples) >= 64
    for example in train.examples + test.examples:
        assert example.object in example.rationale
        assert example.object not in example.candidates
        assert parse_answer(example, worked_reply(example)).value == example.answer


@pytest.mark.parametrize(
    ("name", "row", "expected"),
    [
        (
            "strategyqa",
            {
                "question": "Is it hot?",
                "answer": False,
                "term": "Mars (planet)",
                "facts": "It is far",
            },
            tt.Example("Is it hot?", "no", rationale="It is far.", subject="Mars"),
        ),
        (
            "commonsenseqa",
            {
                "question": "Where is tea?",
                "question_concept": "tea",
                "choices": {"label": ["A", "B"], "text": ["sky", "cup"]},
                "answerkey": "B",
            },
            tt.Example("Where is tea?", "B", ("sky", "cup"), subject="tea"),
        ),
        (
            "socialiqa",
            {"context": "Al ran.", "question": "Why?", "label": "3\n"}
            | {"answera": "x", "answerb": "y", "answerc": "z"},
            tt.Example("Why?", "C", ("x", "y", "z"), "Al ran."),
        ),
    ],
)
def test_rows_in_the_hubs_layout(name, row, expected):
    assert BENCHMARKS[name].example(row) == expected


@pytest.mark.parametrize(
    ("name", "train", "test"),
    [
        ("strategyqa", 2061, 229),
        ("commonsenseqa", 9741, 1221),
        ("socialiqa", 33410, 1954),
        ("winogrande", 10234, 1267),
    ],
)
def test_the_publishers_files(published, name, train, test):
    trained, tested = (tt.load_questions(published / name, split) for split in ("train", "test"))
    left_out = sum(int(re.search(r"\d+", note)[0]) for note in trained.notes)
    assert (trained.name, len(trained.examples) + left_out, len(tested.examples)) == (
        name,
        train,
        test,
    )
    assert not {e.key for e in trained.examples} & {e.key for e in tested.examples}
    assert {e.answer for e in tested.examples} == set(tested.examples[0].options)


def test_strategyqa_facts_are_the_rationale_and_never_in_the_prompt(published):
    for example in tt.load_questions(published / "strategyqa").examples:
        assert re.search(r"[.!?]\W?$", example.rationale)
        assert ask(example) == f"Q: {example.question}"


def test_ecqa_explains_training_questions_only(published):
    train, test = (tt.load_questions(published / "commonsenseqa", s) for s in ("train", "test"))
    assert 6200 < sum(bool(example.rationale) for example in train.examples) <= 7112 - 794 + 10
    assert not any(example.rationale for example in test.examples)
