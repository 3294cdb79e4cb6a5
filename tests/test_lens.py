import oracles
import tiny
import torch
from numpy.testing import assert_allclose
from torch.testing import assert_close

import tracetune as tt


def test_curves_equal_each_output_put_through_the_models_own_ending(family_model):
    model, cases = family_model, tiny.cases(family_model)
    curves = tt.lens_curves(model, cases).at["object"]
    for index, case in enumerate(cases.cases):
        logits, seen = oracles.forward(model, case.object.tokens)
        for component, kind in enumerate(["resid_post", "attn_out", "mlp_out"]):
            for layer in range(3):

                def as_last_output(site, rows, value=seen[kind, layer]):
                    return value if site == ("resid_post", 2) else rows

                read = oracles.forward(model, case.object.tokens, as_last_output)[0][-1].softmax(-1)
                expected = [read[case.object.target], read[list(case.object.rivals)].mean()]
                assert_allclose(curves[index, component, layer], expected, rtol=1e-3)
        assert_allclose(curves[index, 0, -1, 0], logits[-1].softmax(-1)[case.object.target], 1e-3)


@torch.no_grad()
def test_the_input_and_the_contributions_sum_to_a_blocks_output(family_model):
    sites = [tt.Site(kind, 1) for kind in ("resid_pre", "attn_out", "mlp_out", "resid_post")]
    *parts, output = tt.Engine(family_model).run(map(tt.Branch, tiny.texts(12, 3)), sites)
    assert_close(sum(parts), output)


def test_knockouts_equal_a_pass_per_mlp(family_model):
    cases = tiny.cases(family_model)
    knockout = tt.rank_mlps(family_model, cases).knockout.values
    for case, effects in zip(cases.cases, knockout, strict=True):
        edits = [(), *((tt.Edit(tt.Site("mlp_out", layer)),) for layer in range(3))]
        runs = [
            oracles.branch(family_model, tt.Branch(case.object.tokens, e))[0][-1] for e in edits
        ]
        clean, *edited = (oracles.metric("prob", None, run, case.object) for run in runs)
        assert_allclose(effects, [clean - each for each in edited], atol=1e-6)


def test_the_table_holds_the_mean_of_each_curve():
    model = tiny.model()
    curves = tt.lens_curves(model, tiny.cases(model, 3))
    table = curves.table().set_index(["position", "component", "layer", "token"])
    assert len(table) == 3 * 3 * 2
    expected = curves.at["object"][:, 2, 1, 1].mean()
    assert_allclose(table.probability["object", "mlp", 1, "candidates"], expected)
