import json
from dataclasses import replace
from itertools import pairwise

import numpy as np
import oracles
import pandas as pd
import pytest
import tiny
import torch
from cli import tracetune

import tracetune as tt

MASK = tt.Mask(((2, 1), (0, 3), (2, 0)), (1,))


@pytest.mark.parametrize("ablation", ["zero", "mean", "resample"])
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_knockouts_equal_a_pass_for_each(family, ablation):
    model = tiny.model(family)
    cases, width = tiny.cases(model, 3), model.anatomy.head_width
    clean = [oracles.forward(model, case.object.tokens)[1] for case in cases.cases]

    def probability(case, parts):
        source = oracles.forward(model, case.counterfactual)[1]

        def change(site, rows):
            for columns in (columns for at, columns in parts if at == site):
                mean = torch.stack([seen[site][-1] for seen in clean]).mean(0)
                value = {"zero": 0 * mean, "mean": mean, "resample": source[site][-1]}[ablation]
                rows[-1, columns] = value[columns]
            return rows

        return float(
            oracles.forward(model, case.object.tokens, change)[0][-1].softmax(-1)[
                case.object.target
            ]
        )

    heads = [(("z", layer), slice(head * width, (head + 1) * width)) for layer, head in MASK.heads]
    removals = [[], heads[:1], heads[:2], heads, [(("mlp_out", 1), slice(None))]]
    base, *expected = (
        np.mean([probability(case, parts) for case in cases.cases]) for parts in removals
    )
    table = tt.knock_out(model, cases, MASK, ablation=ablation, random_sets=2).table
    assert list(table[table.set == "traced"]["drop"]) == pytest.approx(
        1 - np.array(expected) / base, abs=1e-4
    )
    assert len(table) == 3 * 4


def test_what_the_ranking_saw_is_left_out():
    model = tiny.model()
    cases = tt.pair_cases(model, [tt.Pair(f"The capital of {n} is", "So") for n in range(5)])
    first = replace(cases, cases=cases.cases[:3])
    mask = tt.choose_mask(model, tt.rank_heads(model, first), tt.rank_mlps(model, first), heads=2)
    assert tt.unseen(cases, mask).cases == cases.cases[3:]
    with pytest.raises(tt.InputError, match="chosen on all of these"):
        tt.knock_out(model, first, mask)


def test_ten_heads_carry_facts_that_smollm2_knows_and_ten_random_ones_do_not(
    smol, published, tmp_path, wandb_off
):
    pairs = []
    for name in (
        "country_capital_city",
        "country_language",
        "country_currency",
        "food_from_country",
    ):
        relation = json.loads((published / "facts" / "relations" / f"{name}.json").read_text())
        facts = [
            (relation["prompt_templates_zs"][0].format(s["subject"]), s["object"])
            for s in relation["samples"]
        ]
        with torch.no_grad():
            tops = tt.Engine(smol).next_logits(
                tuple(smol.tokenizer(p)["input_ids"]) for p, _ in facts
            )
            known = [
                f
                for f, top in zip(facts, tops, strict=True)
                if top.argmax() == smol.tokenizer(f" {f[1]}")["input_ids"][0]
            ]
        pairs += [
            {"prompt": prompt, "counterfactual": other, "target": f" {target}"}
            for (prompt, target), (other, foil) in pairwise(known[:10])
            if target != foil
        ]
    pd.DataFrame(pairs).to_csv(tmp_path / "facts.csv")
    flags = [
        "--model",
        smol.identity.name,
        "--data",
        tmp_path / "facts.csv",
        "--out",
        tmp_path / "out",
    ]
    assert tracetune("analyze", "knockout", *flags) == 0
    heads = pd.read_csv(tmp_path / "out" / "overview.csv").set_index("part").loc["heads"]
    assert (heads.removed, len(pairs) >= 20) == (10, True)
    assert heads["drop"] >= 0.3
    assert heads.random_mean < 0.05
