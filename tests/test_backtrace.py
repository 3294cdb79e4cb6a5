import json

import numpy as np
import oracles
import planted
import pytest
import tiny
import torch
from cli import leet, tracetune
from numpy.testing import assert_allclose
from torch.testing import assert_close

import tracetune as tt
from tracetune.interpret.heads import head_output
from tracetune.interpret.swaps import swaps


def path(trace):
    return [
        (hop.token, [(h.layer, h.head) for h in hop.heads][:1], [link.token for link in hop.links])
        for hop in trace.hops
    ]


def test_the_planted_path_is_recovered():
    model = planted.model({(0, 1): (4, 2), (1, 3): (6, 5)})
    trace = tt.Tracer(model).text("the red Mary sea says", " Mary so Mary")
    assert path(trace) == [(7, [(1, 3)], [5]), (5, [(0, 1)], [2])]
    assert trace.reaches_question
    assert trace.hops[0].heads[0].decoded[0] == "Mary"
    assert len(trace.hops[0].heads[0].decoded) == 20
    assert trace.hops[0].counterfactual == "the red Alice sea says Alice so"


def test_what_never_reaches_the_logits_is_traced_at_a_middle_layer():
    """A head of layer 0 puts the answer at "so", from where the last head copies it on."""
    model = planted.model({(0, 2): (5, 2), (1, 0): (6, 5)})
    attention = model.blocks[1].attn
    values = attention.c_attn.weight[:, 8 * planted.SLOTS : 9 * planted.SLOTS]
    values[:] = values.roll(2 * planted.SLOTS, 0)  # it reads the prediction, not the token
    prompt, reply = "the red Mary sea says", " so and Mary"
    trace = tt.Tracer(model).text(prompt, reply)
    assert path(trace) == [(7, [(1, 0)], [5]), (5, [(0, 2)], [2])]
    assert (trace.hops[1].target, trace.hops[1].layer is not None) == ("Mary", True)

    asked = tt.Tracer(model, tt.TraceOptions(token="so", layer=0)).text(prompt, reply)
    assert (path(asked), asked.hops[0].layer) == ([(5, [(0, 2)], [2])], 0)


def test_gpt2_leads_from_an_indirect_object_to_that_name(gpt2):
    trace = tt.Tracer(gpt2).text("When John and Mary went to the store, John gave a drink to")
    (hop,) = trace.hops
    assert hop.target == " Mary"
    assert (hop.links[0].token, trace.tokens[hop.links[0].token]) == (3, " Mary")
    assert (hop.heads[0].layer, hop.heads[0].head, hop.heads[0].decoded[0]) == (9, 9, " Mary")


def test_a_rationale_is_traced_to_its_subject_visiting_each_token_once(smol):
    trace = tt.Tracer(smol, tt.TraceOptions(token="Lima")).question(
        "Would an ambassador to Peru live on the coast?",
        "The capital of Peru is Lima. So the answer is yes.",
        shots=tt.load_shots("yes/no")[:1],
    )
    assert "".join(trace.tokens).startswith(" Would an ambassador")
    assert ("object", "subject") in set(tt.count_hops([trace]).set_index(["from", "to"]).index)
    assert len({hop.token for hop in trace.hops}) == len(trace.hops)
    assert all(end < start for start, end in trace.edges())
    assert trace.reaches_question


@pytest.mark.parametrize("effect", ["total", "path"])
def test_middle_layer_patching_equals_a_pass_per_head(family_model, effect):
    cases = tiny.cases(family_model, 1)
    (case,) = cases.cases

    def lens(*edits):
        frozen = "nothing" if effect == "total" else "heads"
        seen = oracles.branch(family_model, tt.Branch(case.object.tokens, edits), frozen)[1]
        return family_model.logits(seen["resid_post", 1][-1]).softmax(-1)[case.object.target]

    expected = np.zeros((2, 4))
    for layer, head in np.ndindex(2, 4):
        expected[layer, head] = lens() - lens(
            tt.Edit(tt.Site("z", layer), tt.Source(case.counterfactual), head=head)
        )
    assert_allclose(
        tt.rank_heads(family_model, cases, effect, "prob", layer=1).mean, expected, atol=1e-6
    )


@torch.no_grad()
def test_patterns_equal_transformers_own(family_model):
    texts, sites = tiny.texts(3, 9, prefix=5), [tt.Site("pattern", layer) for layer in range(3)]
    readings = tt.Engine(family_model, rows=1).run(
        [tt.Branch(text, read=(-2,)) for text in texts], sites
    )
    for index, text in enumerate(texts):
        stock = family_model.network(torch.tensor([text]), output_attentions=True).attentions
        for reading, expected in zip(readings, stock, strict=True):
            assert_close(
                reading[index, :, : len(text) - 1], expected[0, :, -2, :-1], atol=1e-5, rtol=1e-4
            )
            assert not reading[index, :, len(text) - 1 :].any()


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@torch.no_grad()
def test_the_heads_outputs_and_the_bias_sum_to_the_attention_output(family):
    model = tiny.model(family)
    z, output = tt.Engine(model).run(
        map(tt.Branch, tiny.texts(5)), [tt.Site("z", 1), tt.Site("attn_out", 1)]
    )
    bias = model.blocks[1].get_submodule(model.anatomy.output)(0 * z[0])
    assert_close(sum(head_output(model, 1, head, z[0]) for head in range(4)) + bias, output[0])


@pytest.mark.parametrize(
    ("reply", "flipped"),
    [
        ("It cannot fly. So the answer is", "It can fly. So the answer is"),
        ("It is not red. So the answer is", "It is red. So the answer is"),
        ("It doesn't fly. So the answer is", "It does fly. So the answer is"),
        ("It can fly. So the answer is", "It can not fly. So the answer is"),
    ],
)
def test_a_conclusion_is_flipped_to_change_an_answer(reply, flipped):
    assert f"Is a hen not a bird? {flipped}" in swaps(
        f"Is a hen not a bird? {reply}", 21, "no", "hen"
    )


def test_a_swap_leaves_the_chat_template_alone():
    template = "<|im_end|>\n<|im_start|>assistant\n"
    variants = list(swaps(f"Is it red?{template}It", 10 + len(template), "is", "", template))
    assert variants == [f"Is it stone?{template}It"]


def test_the_command_writes_a_trace_and_logs_its_page(tmp_path):
    prompt = ["--model", "openai-community/gpt2", "--prompt", "When Tom and Ann met, Ann waved at"]
    assert tracetune("analyze", "backtrace", *prompt, "--out", tmp_path) == 0
    (trace,) = json.loads((tmp_path / "trace.json").read_text())["traces"]
    assert trace["tokens"][trace["hops"][0]["links"][0]["token"]] == " Tom"
    assert leet("summary", tmp_path)["summary"]["report"]["_type"] == "html-file"
    assert (
        tracetune("analyze", "backtrace", *prompt, "--token", "Bob", "--out", tmp_path / "b") == 2
    )


def test_a_letter_is_traced_by_moving_its_option():
    asked, reply = (
        "Which is wet?\nChoices: (A) sand (B) rain (C) dust",
        " Rain is. So the answer is (",
    )
    first, second, *_ = swaps(f"{asked}\nA:{reply}", len(asked) + 4, "B", "", "\nA: ")
    assert first == f"Which is wet?\nChoices: (A) rain (B) sand (C) dust\nA:{reply}"
    assert second == f"Which is wet?\nChoices: (A) sand (B) dust (C) rain\nA:{reply}"
