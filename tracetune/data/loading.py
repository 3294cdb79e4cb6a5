"""Finding a question set by name, folder or file, and keeping its splits apart."""

import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

import yaml

from tracetune.cyclic import tasks
from tracetune.data import builtin
from tracetune.data.benchmarks import (
    BENCHMARKS,
    companions,
    hub_rows,
    recognise,
    with_explanations,
    with_labels,
)
from tracetune.data.example import Example, Pair, Questions, fold
from tracetune.data.files import Row, read_rows
from tracetune.data.rows import own_example, own_pair
from tracetune.errors import InputError
from tracetune.settings import Split

NAMED_SETS = (*BENCHMARKS, *builtin.TOPICS, *tasks.NAMES)


def load_questions(
    data: str | Path,
    split: Split = "test",
    *,
    test: str | Path | None = None,
    hold_out: float = 0.0,
    avoid: Sequence[Questions] = (),
    limit: int | None = None,
    shots: int | None = None,
    shots_file: str | Path | None = None,
    rationales: str | Path | None = None,
) -> Questions:
    """One split of a named set, of a publisher's folder, or of a file.

    A file serves whole as either split, unless `test` names another or `hold_out` is the share of
    it to test on. Training questions and worked examples that are also in the test split, or among
    `avoid`, are left out and noted. So are those without a rationale, given a file of `rationales`.
    """
    name, tested = _read(test or data, "test")
    trained = tested
    if single := test is None and Path(data).is_file():
        if hold_out:
            trained, tested = _hold_out(tested, hold_out)
    elif split == "train":
        trained = _read(data, "train")[1]
    banned = {example.key for questions in avoid for example in questions.examples}
    if split == "test" or hold_out or not single:
        banned |= {example.key for example in tested}

    notes: list[str] = []

    def untested(examples: Sequence[Example], what: str) -> tuple[Example, ...]:
        kept = tuple(example for example in examples if example.key not in banned)
        if dropped := len(examples) - len(kept):
            notes.append(f"{name}: left out {dropped} {what} that a test set also has.")
        return kept

    examples = untested(trained, "training questions") if split == "train" else tuple(tested)
    if rationales and split == "train":
        written = {e.key: e.rationale for e in _read(rationales, "train")[1]}
        filled = [replace(e, rationale=e.rationale or written.get(e.key, "")) for e in examples]
        examples = tuple(example for example in filled if example.rationale)
        if dropped := len(filled) - len(examples):
            notes.append(f"{name}: left out {dropped} questions without a rationale.")
    if not examples:
        raise InputError(
            f"No {split} questions are left in {data}. Give more questions, or a --test file "
            "that differs from them."
        )
    ((kind, _),) = Counter(example.kind for example in tested or trained).most_common(1)
    worked = load_shots(kind, shots_file, name)
    if shots is not None and shots > len(worked):
        raise InputError(f"{name} has {len(worked)} worked examples. Give more with --shots_file.")
    chosen = untested(worked, "worked examples")[:shots]
    return Questions(name, examples[:limit], chosen, split, tuple(notes))


def split_off(questions: Questions, share: float) -> tuple[Questions, Questions]:
    """Training questions, and a share of them to validate on."""
    kept, held = _hold_out(list(questions.examples), share)
    if not kept:
        raise InputError(
            f"Holding out {share:.0%} leaves nothing to train on. Give more questions."
        )
    return replace(questions, examples=tuple(kept)), replace(questions, examples=tuple(held))


def has_test_split(data: str | Path, test: str | Path | None, hold_out: float) -> bool:
    return bool(test or hold_out or not Path(data).is_file())


def holds_pairs(data: str | Path) -> bool:
    columns = _first(read_rows(Path(data))) if Path(data).is_file() else {}
    return "prompt" in columns and "question" not in columns


def load_pairs(path: str | Path, limit: int | None = None) -> list[Pair]:
    return _convert(read_rows(Path(path)), own_pair)[:limit]


def _read(data: str | Path, split: Split) -> tuple[str, list[Example]]:
    path, name = Path(data), str(data).lower()
    if not data:
        raise InputError("There is no data. Give --data a question set's name or a file.")
    if path.is_file():
        return _read_file(path)
    if name in builtin.TOPICS:
        return name, builtin.examples(name, split)
    if name in tasks.NAMES:
        return name, tasks.load_task(name).examples(split)
    if path.is_dir():
        for known in BENCHMARKS.values():
            if (path / known.train_file).exists() and (path / known.test_file).exists():
                return _read_file(
                    path / (known.train_file if split == "train" else known.test_file)
                )
    if name in BENCHMARKS:
        return name, _convert(hub_rows(BENCHMARKS[name], split), BENCHMARKS[name].example)
    raise InputError(
        f"'{data}' is not a file, nor a folder with a benchmark's train and dev files, "
        f"nor one of: {', '.join(NAMED_SETS)}."
    )


def _read_file(path: Path) -> tuple[str, list[Example]]:
    rows = read_rows(path)
    benchmark = recognise(_first(rows))
    if benchmark is None:
        examples = _convert(rows, own_example)
        answers = {example.answer.upper() for example in examples if example.kind == "open"}
        if len(answers) > 1 and (answers == {"0", "1"} or answers <= set("ABCDE")):
            raise InputError(
                f"The answers in {path} are all {' or '.join(sorted(answers))}, and it has no "
                "`choices` for them. Add that column, or write the answers out, as yes and no."
            )
        return path.stem, examples
    if benchmark.name == "socialiqa" and "label" not in _first(rows):
        rows = with_labels(rows, path)
    examples = _convert(rows, benchmark.example)
    # ECQA explains some dev questions too. Joining from the training file leaves those out.
    _, ecqa = companions(path)
    if benchmark.name == "commonsenseqa" and path.name == benchmark.train_file and ecqa.exists():
        examples = with_explanations(examples, ecqa)
    return benchmark.name, examples


def _first(rows: dict[str, Row]) -> Row:
    return next(iter(rows.values()))


def _convert[Item](rows: dict[str, Row], convert: Callable[[Row], Item]) -> list[Item]:
    items = []
    for place, row in rows.items():
        try:
            items.append(convert(row))
        except InputError as error:
            raise InputError(f"{place}: {error}") from error
        except (AttributeError, KeyError, TypeError) as error:
            raise InputError(
                f"{place} does not follow the benchmark's format ({error!r}). Fetch it again."
            ) from error
    return items


def _hold_out(examples: list[Example], share: float) -> tuple[list[Example], list[Example]]:
    """Split by a hash, so that row order plays no part and a subject stays on one side."""
    if not 0 < share < 1:
        raise InputError(f"Cannot hold out {share} of the questions. Give a share between 0 and 1.")
    groups = [fold(example.subject) or example.key for example in examples]
    order = sorted(set(groups), key=lambda group: (zlib.crc32(group.encode()), group))
    tested = set(order[: max(1, round(share * len(order)))])
    sides: tuple[list[Example], list[Example]] = [], []
    for example, group in zip(examples, groups, strict=True):
        sides[group in tested].append(example)
    return sides


def load_shots(kind: str, path: str | Path | None = None, name: str = "") -> list[Example]:
    """Worked examples: those of a file, of a named set, or else for a kind of question."""
    if path:
        return _read(path, "train")[1]
    if name in builtin.TOPICS:
        return builtin.examples(name, "shots")
    if name in tasks.NAMES and kind == "open":
        return tasks.load_task(name).examples("shots")
    written = yaml.safe_load(files("tracetune.data").joinpath("shots.yaml").read_text("utf-8"))
    return [own_example(row) for row in written.get(name, written[kind])]
