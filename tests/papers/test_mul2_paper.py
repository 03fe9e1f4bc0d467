"""MuL_2's Tables I and II, on the paper's own models and inputs.

The figures leave out seeds that a model gets wrong, so they differ a little from the printed ones.
"""

import pytest


def campaign(cli, data, model, radius, *more):
    files = data / f"mnist/models/deephunter_{model}.onnx", data / "mnist/mul2_inputs1000.npz"
    return cli("run", *files, "-o", "c", "--preset", "mul2", "--radius", radius, *more).json


def close_to(share):
    return pytest.approx(share, abs=0.01 if share > 0.4 else share / 5)


@pytest.mark.parametrize(
    ("model", "radius", "skipped", "misclassified", "abstained"),
    [
        ("lenet1", 4, 6, 0.0270, 0),
        ("lenet5", 4, 0, 0.00136, 0),
        ("lenet1", 11, 6, 0.818, 0.0173),
        ("lenet5", 11, 0, 0.412, 0.0280),
    ],
)
@pytest.mark.slow
def test_the_rates_of_misclassification_and_abstention_match_the_paper(
    cli, data, model, radius, skipped, misclassified, abstained
):
    totals = campaign(cli, data, model, radius, "--samples", 200_000, "--rng", 1, "--json")
    wrong = totals["failures"] + totals["abstained"]
    assert totals["samples"] == 200_000
    assert (totals["seeds"], totals["seeds_skipped"]) == (1000 - skipped, skipped)
    assert wrong / totals["samples"] == close_to(misclassified)
    assert totals["abstained"] / wrong == close_to(abstained)
    assert sum(count for _, _, count in totals["confusion"]) == totals["failures"]


def test_rejecting_samples_out_of_bounds_drops_nearly_all_as_in_strategy_c(cli, data):
    more = "--mutator", "sphere:bounds=reject", "--samples", 3000, "--rng", 1, "--json"
    totals = campaign(cli, data, "lenet5", 4, *more)
    assert totals["samples"] == 3000
    drawn = totals["rejected"] + totals["samples"]
    assert totals["rejected"] / drawn == pytest.approx(0.9856, abs=0.002)
