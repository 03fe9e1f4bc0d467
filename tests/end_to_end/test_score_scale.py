"""Findings do not depend on the units of a model's scores."""

import numpy as np
import pytest
from planted_faults import RADIUS, as_function, robust_model

import fuzzcore
from support import SEEDS, Around


def test_the_scale_of_the_scores_changes_no_finding():
    def found(scale, after=lambda y: y, **settings):
        model, name = Around(after=lambda y: scale * after(y)), f"c{len(tried)}"
        tried.append(name)
        settings = {"radius": 2, "queries": 3000, "max_seeds": 30, "rng": 1, **settings}
        summary = fuzzcore.run(model, SEEDS, corpus=name, **settings)
        assert summary.seeds_broken > 10
        return [(f.seed_index, f.outcome) for f in fuzzcore.open(name).findings()]

    tried = []
    # Powers of two round alike, so even the search's path must be the same.
    assert found(2.0**-17) == found(1) == found(2.0**17)
    shares = {"after": lambda y: y.softmax(1), "black_box": True, "radius": 4}
    assert len(found(2.0**-17, **shares)) == pytest.approx(len(found(1, **shares)), rel=0.2)


@pytest.mark.parametrize("scale", [1e-5, 1, 1e5])
def test_the_scale_changes_no_broken_seed_in_a_regression_or_between_models(scale):
    model, (seeds, labels) = robust_model()
    values = {"task": "regression", "oracle": f"metamorphic:tolerance={0.035 * scale}"}
    summary = fuzzcore.run(
        lambda x: scale * x[:, 1:2], seeds, corpus="a", radius=RADIUS, samples=2000, rng=0, **values
    )
    assert summary.seeds_broken == 20

    def shifted(x):
        return scale * as_function(model)(x + np.float32([0.23, 0, 0, 0]))

    settings = {"radius": RADIUS, "samples": 2000, "rng": 0, "against": shifted}
    assert fuzzcore.run(model, (seeds, labels), corpus="b", **settings).seeds_broken == 10
