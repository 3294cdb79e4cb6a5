"""The cyclic tasks, and each experiment against a naive version or a planted answer."""

from dataclasses import replace
from itertools import product

import numpy as np
import oracles
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import tracetune as tt
from tracetune.cyclic.das import Search, Streams, hits, learn_bases, random_basis
from tracetune.cyclic.interchange import LABELS, depths, draw_pairs, expected, patched_answers
from tracetune.cyclic.probes import probe, waves
from tracetune.model.neurons import Neurons

MONTHS = tt.load_task("months")
SMALL = tt.Task("small", "{input} and {offset}", ("May", "June", "a river", "a river of", "12"), 3)


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def test_the_tasks_have_the_papers_sizes_and_answers():
    tasks = [tt.load_task(name) for name in ("months", "weekdays", "hours", "addition")]
    assert [len(task.pairs()) for task in tasks] == [288, 98, 1152, 10_000]
    assert [task.answer(27) for task in tasks] == ["March", "Saturday", "03:00", "27"]
    assert MONTHS.ask(12, 1)[0] == "Answer in one word. What month is 1 month after December?"
    assert MONTHS.ask(5, 21, words=True)[0].endswith("twenty-one months after May?")


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
@pytest.mark.parametrize("chat", [False, True])
def test_positions_are_the_last_tokens_of_their_spans_in_prompts_of_any_length(kind, chat):
    model = tt.Model.of(tiny.network(), tiny.tokenizer(kind, chat))
    problems = tt.pose(model, MONTHS, tt.CycleOptions(offsets="words", limit=12))
    assert len({len(problem.tokens) for problem in problems.all}) > 1
    for problem in problems.all:
        month, offset, whole = (
            model.tokenizer.decode(problem.tokens[: at + 1]) for at in problem.positions
        )
        question, ends = MONTHS.ask(problem.input, problem.offset, words=True)
        assert month.endswith(question[: ends["input"]]) and offset.endswith(
            question[: ends["offset"]]
        )
        assert whole.count("<s>") == 1 and whole.rstrip().endswith("assistant" if chat else "A:")


def test_a_users_cycle_comes_from_a_config(tmp_path):
    path = tmp_path / "notes.yaml"
    path.write_text('question: "{offset} above {input}?"\nitems: [do, re, mi]\n')
    task = tt.load_task(str(path))
    assert (task.name, task.ask(3, 2)[0], task.answer(5), task.offsets) == (
        "notes",
        "2 above mi?",
        "re",
        6,
    )
    path.write_text('question: "Above {input}?"\nitems: [do, re, mi]\n')
    with pytest.raises(tt.InputError, match=r"with \{input\} and \{offset\}"):
        tt.load_task(str(path))


def test_a_task_serves_as_a_question_set_with_its_splits_apart():
    train, test = (tt.load_questions("weekdays", split) for split in ("train", "test"))
    assert (len(train.shots), len(train.examples), len(test.examples), train.notes) == (
        4,
        74,
        20,
        (),
    )
    assert all(example.rationale.endswith(f"{example.answer}.") for example in train.examples)


def test_a_model_that_cannot_do_the_task_is_refused_with_its_accuracy():
    with pytest.raises(tt.InputError, match=r"answers \d+ of 98 prompts \(\d+%\)"):
        tt.pose_for_study(tiny.model(), tt.load_task("weekdays"))


@pytest.fixture(scope="module", params=["llama", "phimoe", "lfm2", "qwen3_moe"])
def taught(request):
    """Half taught, with answers of several tokens, of which one starts another."""
    model, options = tiny.model(request.param), tt.CycleOptions()
    recipe = tt.Recipe(method="sft", lr=1e-2, epochs=25, batch_size=15)
    tt.Trainer(model, tt.toy_lessons(model, [SMALL], 0, options), recipe=recipe).train()
    model.network.requires_grad_(False)
    return tt.pose(model, SMALL, options)


def naive_answer(problems, problem, edits=()):
    """The longest answer whose every token wins under teacher forcing, with nothing running on."""
    model, found = problems.engine.model, None
    for number, answer in sorted(problems.answers.items(), key=lambda item: len(item[1])):
        logits = oracles.branch(model, tt.Branch(problem.tokens + answer, edits))[0]
        *tokens, following = logits[len(problem.tokens) - 1 :].argmax(-1).tolist()
        open_ended = SMALL.answer(number) in ("12", "a river")
        runs_on = open_ended and model.tokenizer.decode([following])[:1].isalnum()
        found = number if tuple(tokens) == answer and not runs_on else found
    return found


def test_interchange_accuracies_equal_a_naive_oracle(taught):
    model, pairs = taught.engine.model, draw_pairs(taught.correct, 5)
    assert taught.correct == [p for p in taught.all if naive_answer(taught, p) == SMALL.wrap(p.sum)]
    naive = np.full((len(pairs), 3, 4), np.nan)
    for (n, (base, source)), p, (d, site) in product(
        enumerate(pairs), range(3), enumerate(depths(model).values())
    ):
        edit = tt.Edit(site, tt.Source(source.tokens, source.positions[p]), base.positions[p])
        naive[n, p, d] = naive_answer(taught, base, (edit,)) or np.nan
    np.testing.assert_array_equal(patched_answers(taught, pairs), naive)

    table = tt.interchange(taught, 5).set_index(["layer", "position", "label"]).iia
    for layer, (p, position), label in product(
        range(-1, 3), enumerate(["input", "offset", "last"]), LABELS
    ):
        wanted = [expected(SMALL, label, *pair) for pair in pairs]
        assert table[layer, position, label] == np.mean(naive[:, p, layer + 1] == wanted)
    assert table.nunique() > 2


def test_answer_probabilities_equal_teacher_forcing(taught):
    problem, edit = taught.all[4], tt.Edit(tt.Site("mlp_out", 1))
    start, naive = len(problem.tokens), []
    for answer in taught.answers.values():
        branch = tt.Branch(problem.tokens + answer, (edit.at(start - 1),))
        table = oracles.branch(taught.engine.model, branch)[0].softmax(-1)
        naive.append(table[range(start - 1, start - 1 + len(answer)), list(answer)].prod())
    assert_close(
        taught.probabilities([problem.edited(edit)])[0], torch.stack(naive), atol=1e-5, rtol=1e-3
    )


def test_probes_find_a_planted_circle_and_nothing_in_random_class_vectors():
    values = torch.arange(240) % 12
    noise = 0.05 * randn(240, 40, seed=1).double()
    circle = waves(values, [12])[:, 0] @ randn(2, 40).double() + 5 + noise
    found, predicted = probe(circle, values.tolist(), [12], 5)
    assert found.r2[0] > 0.99 and found.r2_new_values[0] > 0.99 and found.permuted_new_values[0] < 0
    assert_close(predicted, waves(values, [12]), atol=0.1, rtol=0)

    for components in (5, None):
        tables = [
            probe(
                randn(12, 40, seed=s).double()[values] + noise, values.tolist(), [12], components
            )[0]
            for s in range(5)
        ]
        assert np.mean([table.r2_new_values[0] for table in tables]) < 0
    assert (
        tables[0].r2[0] > 0.99 and tables[0].permuted[0] > 0.99
    )  # new prompts alone are memorised


def test_fourier_probes_find_the_planted_periods_and_nothing_at_a_constant_site():
    sums = torch.arange(300) % 100
    rows = waves(sums, [2, 5, 10]).flatten(1) @ randn(6, 30).double()
    table = probe(rows, sums.tolist(), range(2, 30))[0]
    assert table.period[table.r2_new_values > 0.2].tolist() == [2, 5, 10]
    assert probe(torch.full((300, 30), 0.1).double(), sums.tolist(), [5], 5)[0].r2[0] <= 0


@given(st.integers(0, 40), st.sampled_from([1.0, 10.0]))
def test_the_joint_move_is_the_shortest_that_makes_the_probes_read_the_target(target, strength):
    weights, bias, rows = (
        randn(3, 2, 20).double(),
        randn(3, 2, seed=1).double(),
        randn(1, 20, seed=2).double(),
    )
    weights[0, 1] = bias[0, 1] = 0
    probes, sums = tt.SumProbes(0, [2, 5, 10], weights, bias, None), torch.tensor([target])
    wanted = strength * probes.read(rows).norm(dim=-1, keepdim=True) * waves(sums, probes.periods)
    joint, sequential, random = (
        probes.moves(rows, sums, strength, m) for m in ("joint", "sequential", "random")
    )
    assert_close(probes.read(rows + joint), wanted)
    assert_close(probes.read(rows + sequential)[:, -1, 0], wanted[:, -1, 0])
    assert_close(random.norm().float(), joint.norm().float())
    assert_close(joint @ torch.linalg.pinv(weights.flatten(0, 1)) @ weights.flatten(0, 1), joint)


@pytest.fixture(scope="module")
def planted():
    """The last token holds its answer on a circle in one plane, which alone the logits read."""
    model, plane = (
        tiny.model(tie_word_embeddings=False),
        random_basis(48, 2, torch.Generator().manual_seed(3)),
    )
    letters = enumerate(model.tokenizer.convert_tokens_to_ids(list("ABCDEFGHIJKL")), 1)
    problems = tt.pose(model, replace(MONTHS, offsets=6))
    problems = replace(problems, answers={number: (token,) for number, token in letters})
    circle = waves(torch.arange(1, 13), [12])[:, 0].float() @ plane.T
    for block in model.blocks:
        block.self_attn.o_proj.weight.zero_()
        block.mlp.down_proj.weight.zero_()
    model.network.model.norm.weight.fill_(1)
    model.network.lm_head.weight.zero_()
    model.network.lm_head.weight[[token for (token,) in problems.answers.values()]] = 4 * circle
    # Each prompt ends in a token of its own, whose embedding is its answer and much else.
    own = [replace(p, tokens=(*p.tokens[:-1], 20 + at)) for at, p in enumerate(problems.all)]
    rest = randn(len(own), 6) @ randn(6, 48, seed=1) / 4
    answers = circle[[MONTHS.wrap(p.sum) - 1 for p in own]]
    model.network.model.embed_tokens.weight[20 : 20 + len(own)] = (
        3 * answers + rest - rest @ plane @ plane.T
    )
    return replace(problems, engine=tt.Engine(model), all=own, correct=own), plane


def test_the_search_recovers_a_planted_subspace_and_a_random_one_does_nothing(planted):
    problems, plane = planted
    options = tt.SearchOptions(ranks=(1, 2), pairs=512, epochs=6, lr=3e-2)
    table, bases = tt.search_subspaces(problems, 1, options)
    best = table.query("chosen and variable == 'output'")
    assert (
        best["rank"].tolist() == [2, 2]
        and best.iia.min() > 0.9
        and best.random_subspace.max() < 0.3
    )
    assert torch.linalg.svdvals(bases["output", "mlp"].T @ plane).min() > 0.97
    assert table.query("variable == 'offset'").iia.max() < 0.5

    subspaces = tt.Subspaces(problems.engine.model.identity, 1, {"months": bases})
    across = tt.patch_across(subspaces, problems, problems, 64).set_index("subspace")["sum"]
    assert across["both"] > 0.4 > 0.2 > across[["none", "random"]].max()


def test_steering_with_the_probes_of_a_planted_circle_gives_the_target(planted):
    problems = planted[0]
    probes = tt.SumProbes.of(problems, 1, [5, 12])
    sweep, table = tt.steer_sums(problems, [probes], [1, 5], prompts=8)
    rates = sweep.table().query("split == 'report'").set_index("direction").on_target
    assert probes.periods == [12] and set(table.origin) == {0}
    assert rates["months, joint"] > 0.9 and rates["months, random"] < 0.2
    peaks = table.loc[table.groupby("target").probability.idxmax()]
    assert peaks.answer.equals(peaks.target)


def test_searches_run_together_equal_one_alone_and_a_swap_after_attention_is_exact(taught):
    streams, pairs = Streams.of(taught, taught.all, 1), draw_pairs(taught.all, 8)
    options, search = (
        tt.SearchOptions(epochs=2, batch_size=4, lr=1e-2),
        Search("input", "attention", 3),
    )
    (alone,) = learn_bases(taught, streams, [search], pairs, options)
    together = learn_bases(taught, streams, [search, Search("output", "mlp", 2)], pairs, options)
    assert_close(together[0], alone, atol=2e-3, rtol=0)

    def middle(problem):
        seen = oracles.forward(taught.engine.model, problem.tokens)[1]
        return (seen[tt.Site("resid_pre", 1)] + seen[tt.Site("attn_out", 1)])[-1]

    naive = []
    for base, source in pairs:
        move = alone @ alone.T @ (middle(source) - middle(base))
        edit = tt.Edit(tt.Site("attn_out", 1), move, len(base.tokens) - 1, combine=torch.add)
        naive.append(naive_answer(taught, base, (edit,)) == expected(SMALL, "input", base, source))
    assert hits(taught, streams, search, alone, pairs) == naive


def test_the_score_recovers_planted_neurons(planted):
    problems, plane = planted
    model = tiny.model()
    problems = replace(problems, engine=tt.Engine(model))
    down = model.blocks[1].mlp.down_proj.weight
    down -= plane @ plane.T @ down
    down[:, [3, 17, 40]] += 5 * plane @ randn(2, 3)
    study = tt.study_neurons(
        problems, tt.Subspaces(model.identity, 1, {"months": {("output", "mlp"): plane}})
    )
    assert set(study.scores.query("selected").neuron) == set(study.by_sum.neuron) == {3, 17, 40}
    assert study.scores.score[3] < 1e-4
    assert study.thresholds.set_index("threshold").neurons[0.4] == 3


@pytest.mark.parametrize(
    "family", ["llama", "gemma2", "gpt2", "gpt_neox", "phimoe", "qwen3_moe", "lfm2"]
)
@torch.no_grad()
def test_neurons_sum_to_the_mlp_and_scaling_them_equals_scaling_their_weights(family):
    model, (text,) = tiny.model(family), tiny.texts(6)
    neurons, sites = Neurons(model, 1), [tt.Site("mlp_in", 1), tt.Site("mlp_out", 1)]
    inputs, outputs = (oracles.forward(model, text)[1][site] for site in sites)
    count = len(neurons.vectors)
    assert_close(neurons.output(inputs, torch.ones(count)), outputs)
    parts = [neurons.activations(inputs, part.tolist()) for part in torch.arange(count).split(48)]
    bias = neurons.output(inputs, torch.zeros(count))
    assert_close(
        neurons._norm(torch.cat(parts, 1) @ neurons.vectors) + bias, outputs, atol=1e-4, rtol=1e-4
    )

    ours = neurons.output(inputs, 1 - 2 * (torch.arange(count) == 5))
    weight = model.blocks[1].get_parameter(f"{model.anatomy.mlp}.{neurons._name}")
    weight = weight if family == "gpt2" else weight.mT
    weight.view(-1, *weight.shape[-2:])[0, 5] *= -1
    assert_close(ours, oracles.forward(model, text)[1][sites[1]])
