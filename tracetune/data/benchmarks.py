"""The four benchmarks, in the formats of their publishers and of the Hub."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from tracetune.data.example import Example
from tracetune.data.files import Row, read_text
from tracetune.errors import InputError


@dataclass(frozen=True)
class Benchmark:
    name: str
    hub: tuple[str, ...]
    hub_test: str
    """The Hub split that serves as the test set: the official ones are mostly unlabelled."""
    train_file: str
    test_file: str
    columns: set[str]
    """These mark a file as this benchmark's."""
    example: Callable[[Row], Example]


def _label(label: object, labels: str) -> str:
    if str(label).strip() not in list(labels):
        raise InputError(
            f"its label is {label!r}, not one of {', '.join(labels)}. "
            "Official test splits are unlabelled: use the dev split."
        )
    return "ABCDE"[labels.index(str(label).strip())]


def _strategyqa(row: Row) -> Example:
    if not isinstance(row.get("answer"), bool):
        raise InputError("it has no true or false `answer`. Use the train or dev split.")
    facts = row.get("facts") or []
    sentences = [" ".join(fact.split()) for fact in ([facts] if isinstance(facts, str) else facts)]
    return Example(
        row["question"].strip(),
        "yes" if row["answer"] else "no",
        rationale=" ".join(s if re.search(r"[.!?]\W?$", s) else f"{s}." for s in sentences if s),
        subject=re.sub(r"\s*\(.*\)", "", row.get("term") or ""),
    )


def _commonsenseqa(row: Row) -> Example:
    if isinstance(question := row["question"], dict):
        stem, concept = question["stem"], question.get("question_concept", "")
        choices = [choice["text"] for choice in question["choices"]]
    else:
        stem, concept, choices = question, row["question_concept"], row["choices"]["text"]
    answer = _label(row.get("answerkey"), "ABCDE")
    return Example(" ".join(stem.split()), answer, tuple(choices), subject=concept)


def _socialiqa(row: Row) -> Example:
    choices = tuple(row[f"answer{letter}"].strip() for letter in "abc")
    answer = _label(row.get("label"), "123")
    return Example(row["question"].strip(), answer, choices, context=row["context"].strip())


def _winogrande(row: Row) -> Example:
    return Example(
        "What does the blank stand for?",
        _label(row.get("answer"), "12"),
        (row["option1"], row["option2"]),
        context=" ".join(row["sentence"].split()),
    )


BENCHMARKS = {
    benchmark.name: benchmark
    for benchmark in [
        Benchmark(
            "strategyqa",
            ("ChilleD/StrategyQA",),
            "test",
            "train.json",
            "dev.json",
            {"qid", "question", "facts"},
            _strategyqa,
        ),
        Benchmark(
            "commonsenseqa",
            ("tau/commonsense_qa",),
            "validation",
            "train_rand_split.jsonl",
            "dev_rand_split.jsonl",
            {"id", "question", "answerkey"},
            _commonsenseqa,
        ),
        Benchmark(
            "socialiqa",
            ("lighteval/siqa",),
            "validation",
            "train.jsonl",
            "dev.jsonl",
            {"context", "question", "answera", "answerb", "answerc"},
            _socialiqa,
        ),
        Benchmark(
            "winogrande",
            ("allenai/winogrande", "winogrande_l"),
            "validation",
            "train_l.jsonl",
            "dev.jsonl",
            {"sentence", "option1", "option2"},
            _winogrande,
        ),
    ]
}


def recognise(row: Row) -> Benchmark | None:
    return next((known for known in BENCHMARKS.values() if known.columns <= row.keys()), None)


def hub_rows(benchmark: Benchmark, split: str) -> dict[str, Row]:
    from datasets import load_dataset

    split = benchmark.hub_test if split == "test" else split
    try:
        rows = load_dataset(*benchmark.hub, split=split)
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot fetch {benchmark.hub[0]} from the Hub ({error}). Check the connection, or "
            f"give --data the folder with {benchmark.train_file} and {benchmark.test_file}."
        ) from error
    return {
        f"{benchmark.hub[0]}, {split} row {number}": {k.lower(): v for k, v in row.items()}
        for number, row in enumerate(rows, 1)
    }


def companions(path: Path) -> tuple[Path, Path]:
    """The files that may complete a publisher's file: its labels, and ECQA's rationales."""
    return path.with_name(f"{path.stem}-labels.lst"), path.with_name("ecqa_train.tsv")


def with_labels(rows: dict[str, Row], path: Path) -> dict[str, Row]:
    """Social IQa's labels are in a file of their own, a line for each row."""
    source, _ = companions(path)
    if not source.exists():
        raise InputError(f"{path} has no labels. Put {source.name} beside it.")
    labels = read_text(source).split()
    if len(labels) != len(rows):
        raise InputError(
            f"{source} has {len(labels)} labels for {len(rows)} rows. Fetch both again."
        )
    return {
        at: {**row, "label": label} for (at, row), label in zip(rows.items(), labels, strict=True)
    }


def with_explanations(examples: list[Example], ecqa: Path) -> list[Example]:
    """Give CommonsenseQA questions the rationales of ECQA, which respells them and has no ids."""

    def key(stem: str, answer: str) -> str:
        return re.sub(r"\W", "", f"{stem}{answer}").casefold()

    rows = [line.split("\t") for line in read_text(ecqa).split("\n") if line.count("\t") == 2]
    found = {key(question.split("\\nOptions:")[0], answer): why for question, answer, why in rows}
    keys = [key(e.question, e.choices[e.options.index(e.answer)]) for e in examples]
    return [
        replace(e, rationale=found.get(k, "").strip()) for e, k in zip(examples, keys, strict=True)
    ]
