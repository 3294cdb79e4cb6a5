from dataclasses import replace

import oracles
import pytest
import tiny
from cli import tracetune

import tracetune as tt
from tracetune.data.prompts import Prompter
from tracetune.interpret.diagnosis import by_assistant, by_gold_facts
from tracetune.interpret.swaps import ask_for_swap

PERU = tt.Example(
    "Would an ambassador to Peru be posted to Quito?",
    "no",
    rationale="The capital of Peru is Lima. Thus, an ambassador would not be posted to Quito.",
    subject="Peru",
)


@pytest.mark.parametrize(
    ("rationale", "expected"),
    [
        ("The capital of Peru is Quito. Thus, yes.", ("reference", "Quito", "Lima")),
        (
            "The capital of Peru is Lima. Thus, an ambassador would be posted to Quito.",
            ("logic", "", ""),
        ),
        ("The capital of Peru is Lima.", ("logic", "", "")),
        (PERU.rationale, ("conclusion", "", "")),
        ("An ambassador lives in an embassy.", ("concept", "", "")),
        ("It is a country with an embassy.", None),
        ("Peru is governed from a coastal city.", None),
        ("The capital of Peru is not Lima.", None),
    ],
)
def test_gold_facts_label_only_what_they_settle(rationale, expected):
    found = by_gold_facts(replace(PERU, object="Lima"), rationale)
    assert (found and (found.error, found.wrong, found.right)) == expected


def test_without_gold_facts_nothing_is_guessed():
    assert by_gold_facts(replace(PERU, rationale=""), "An ambassador lives in an embassy.") is None


def test_the_assistants_verdict_is_validated_and_marked_as_a_models(scripted, tmp_path):
    url, replies, _ = scripted
    replies += [
        (200, '{"error": "silly"}'),
        (200, '```json\n{"error": "reference", "wrong": "Cusco", "right": "Lima"}\n```'),
    ]
    found = by_assistant(tt.Assistant(url, "any", tmp_path), PERU, "Peru is ruled from Cusco.")
    assert found == ("reference", "assistant (model-labelled)", "Cusco", "Lima", 19)


def test_the_assistant_must_change_a_text_to_give_a_counterfactual(scripted, tmp_path):
    url, replies, _ = scripted
    replies += [(200, '{"text": "Peru is in"}'), (200, '{"text": "Mali is in"}')]
    assert ask_for_swap(tt.Assistant(url, "any", tmp_path), "Peru is in", "South") == "Mali is in"


def test_a_model_that_never_answers_has_only_unclassified_failures_and_no_traces(
    tmp_path, wandb_off
):
    flags = ["--model", tiny.save(tmp_path / "model"), "--data", "animals", "--limit", 2]
    for command in ("failures", "backtrace"):
        assert (
            tracetune(
                "analyze", command, *flags, "--max_new_tokens", 2, "--out", tmp_path / command
            )
            == 0
        )
    assert (tmp_path / "failures" / "counts.csv").read_text().split()[1] == "unclassified,nothing,2"
    assert (tmp_path / "backtrace" / "hops.csv").read_text() == "from,to,traces,share\n"


def test_a_model_with_no_wrong_answer_has_an_empty_table(smol):
    asked = tt.load_questions("countries", limit=1)
    said = tt.evaluate(smol, asked).records[0].prediction
    failures = tt.explain_failures(
        smol, replace(asked, examples=(replace(asked.examples[0], answer=said),))
    )
    assert (failures.describe(), failures.metrics()) == ("0 of 1 answers are wrong.", {})
    assert not failures.figure().data


def test_a_reference_error_gives_the_right_objects_rank_and_where_it_lost(smol):
    questions = tt.load_questions("countries", limit=8)
    failures = tt.explain_failures(smol, questions)
    references = failures.table[failures.table.error == "reference"]
    assert len(failures.curves.at["wrong_object"]) == len(references) > 0
    assert set(references.labelled_by) == {"gold facts"}

    row = references.iloc[0]
    example = next(e for e in questions.examples if e.question == row.question)
    said = row.reply[: row.reply.index(f" {row.wrong}")]
    logits, seen = oracles.forward(smol, Prompter(smol, questions.shots).encode(example, said))
    right, wrong = (smol.tokenizer(f" {word}")["input_ids"][0] for word in (row.right, row.wrong))
    assert row["rank"] == logits[-1].argsort(descending=True).tolist().index(right) + 1
    assert row.in_top_5 == (row["rank"] <= 5)
    lenses = [smol.logits(seen["resid_post", layer][-1]) for layer in range(29)]
    led = [
        at
        for at, lens in enumerate(lenses)
        if right in lens.topk(5).indices and lens[right] > lens[wrong]
    ]
    assert references.lost_at_layer.fillna(-1).iloc[0] == (led[-1] + 1 if led else -1)
