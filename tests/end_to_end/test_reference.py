"""A converted model is compared with its reference, and its findings are confirmed there."""

import numpy as np
import pytest
import torch
from torch import nn

import fuzzcore
from support import DENSE, Around, counts_of, digits, findings_of, lenet, offering, onnx_scores

X, Y = (part[:40] for part in digits())
SEEDS = torch.from_numpy(X[:, None] / np.float32(255))


class Counting(Around):
    """The dense network as a reference, which counts its rows."""

    name, rows = "the runtime", 0

    def forward(self, x):
        self.rows += len(x)
        return super().forward(x)


class Faulty(nn.Module):
    """A conversion of the dense network that does `fault` to the rows for which `when` holds."""

    def __init__(self, when, fault=lambda scores: scores.roll(1, 1)):
        super().__init__()
        self.inner, self.when, self.fault = lenet(DENSE), when, fault

    def forward(self, x):
        scores, rows = self.inner(x), self.when(x.detach().flatten(1))
        return torch.where(rows[:, None], self.fault(scores), scores) if rows.any() else scores


def distances(x):
    return torch.cdist(x.double(), SEEDS.flatten(1).double()).amin(1)


def is_shifted(x):
    """Only a brighter image has no black pixel, so the comparison at the start misses these."""
    return x.amin(1) > 0


def crash(scores):
    raise IndexError("out of range")


def offer(conversion, reference=None):
    class Loader(fuzzcore.Loader):
        def accepts(self, source):
            return source == "converted:"

        def load(self, source):
            return fuzzcore.Model(conversion, repeatable=True, reference=reference)

    return offering(loaders={"converted": Loader()})


def run(conversion, reference=None, corpus="c", **settings):
    plugin = offer(conversion, Counting(DENSE) if reference is None else reference)
    settings = {"samples": 1500, "rng": 1, "radius": 4, "plugin": plugin} | settings
    return fuzzcore.run("converted:", (X, Y), corpus=corpus, **settings)


def assert_all_fail_on_the_reference():
    findings = list(fuzzcore.open("c").findings())
    assert all(finding.oracle != "exception" for finding in findings)
    for finding in findings:
        assert onnx_scores(DENSE, finding.input[None]).argmax() == finding.predicted
    return findings


def test_a_faithful_conversion_gives_the_same_campaign_with_the_same_queries(caplog):
    reference = Counting(DENSE)
    summary = run(lenet(DENSE), reference)
    settings = {"samples": 1500, "rng": 1, "radius": 4, "plugin": offer(lenet(DENSE))}
    fuzzcore.run("converted:", (X, Y), corpus="plain", **settings)
    assert (findings_of("c"), counts_of("c")) == (findings_of("plain"), counts_of("plain"))
    assert summary.findings + len(X) <= reference.rows < summary.failures + 200
    assert "conversion" not in caplog.text


@pytest.mark.parametrize(
    ("conversion", "reason"),
    [
        (Faulty(lambda x: (x == SEEDS[4].flatten()).all(1)), "answers otherwise than the runtime"),
        (Faulty(lambda x: distances(x) > 0.01), "answers otherwise than the runtime"),
        (Faulty(lambda x: distances(x) > 0.01, lambda y: y * 1.002), "by up to 0.0"),
        (Faulty(lambda x: distances(x) > 0.01, lambda y: y * torch.nan), "by up to inf"),
        (Faulty(lambda x: (x == SEEDS[4].flatten()).all(1), crash), "raises IndexError"),
        (Around(DENSE, after=lambda y: y[:1]), "returns 1x10 values"),
    ],
)
def test_a_conversion_that_differs_at_the_start_becomes_a_black_box(conversion, reason, caplog):
    summary = run(conversion)
    assert reason in caplog.text
    assert "black box through the runtime" in caplog.text
    assert "gradient" not in summary.mutators
    assert summary.seeds == (onnx_scores(DENSE, SEEDS.numpy()).argmax(1) == Y).sum()
    assert assert_all_fail_on_the_reference()


def test_such_a_campaign_resumes_as_a_black_box():
    conversion = Faulty(lambda x: (x == SEEDS[4].flatten()).all(1))
    run(conversion, samples=500)
    conversion.when = crash
    assert fuzzcore.resume("c", plugin=offer(conversion, Counting(DENSE)), samples=500).findings
    assert_all_fail_on_the_reference()


@pytest.mark.parametrize("fault", [lambda scores: scores.roll(1, 1), crash])
def test_a_difference_that_shows_later_gives_no_false_finding(fault, caplog):
    summary = run(Faulty(is_shifted, fault), mutator="brightness", coverage="nc", samples=600)
    assert "From now on the runtime gives every answer" in caplog.text
    assert summary.samples == 600
    assert_all_fail_on_the_reference()


def test_a_conversion_that_hides_failures_is_noticed_during_the_search(caplog):
    summary = run(lenet(DENSE), Faulty(is_shifted), mutator="brightness:high=0.01", samples=80_000)
    assert "From now on its reference gives every answer" in caplog.text
    assert summary.seeds_broken == summary.seeds


def test_replay_judges_on_the_reference():
    run(lenet(DENSE), Faulty(is_shifted), mutator="brightness:high=0.01", samples=80_000)
    result = fuzzcore.replay("c", plugin=offer(lenet(DENSE), Faulty(is_shifted)))
    assert result.still_failing == fuzzcore.open("c").summary().findings > 0


def test_a_sweep_runs_every_case_on_the_reference():
    plugin = offer(lenet(DENSE), Faulty(is_shifted))
    spec = "brightness:low=0,high=0.01"
    result = fuzzcore.sweep("converted:", (X, Y), mutator=spec, plugin=plugin)
    assert result.refuted == result.seeds > 0


def test_nothing_is_proved_of_a_conversion_that_differs_in_the_ball():
    def is_off_the_grid(x):
        return ((x * 255 - (x * 255).round()).abs() > 0.1).any(1)

    plugin = offer(lenet(DENSE), Faulty(is_off_the_grid))
    with pytest.raises(fuzzcore.InputError, match="would not cover the model"):
        fuzzcore.verify("converted:", (X, Y), radius=1 / 255, plugin=plugin)


def test_a_compared_model_is_judged_on_its_reference_too(caplog):
    plugin = offer(Faulty(is_shifted), Counting(DENSE))
    settings = {"mutator": "brightness", "samples": 600, "rng": 1, "plugin": plugin}
    summary = fuzzcore.run(DENSE, (X, Y), corpus="c", against="converted:", **settings)
    assert "the conversion of --against converted:" in caplog.text
    assert summary.findings == 0


@pytest.mark.parametrize("shape", [(28, 28), (784,)])
def test_a_model_of_whole_numbers_gets_the_levels_of_8_bit_data(shape):
    seen, model = [], Around(DENSE, lambda x: seen.append(x) or x.view(-1, 1, 28, 28) / 255)

    class Loader(fuzzcore.Loader):
        def accepts(self, source):
            return True

        def load(self, source):
            return fuzzcore.Model(model, shape, integer_range=(0, int(source)))

    settings = {"samples": 200, "rng": 1, "plugin": offering(loaders={"whole": Loader()})}
    summary = fuzzcore.run("255", (X.reshape(-1, *shape), Y), corpus="c", **settings)
    values = torch.cat(seen).detach()
    assert values.equal(values.round())
    assert (values.min(), values.max()) == (0, 255)
    assert "gradient" in summary.mutators
    with pytest.raises(fuzzcore.InputError, match=r"from 0 to 127.*0 to 255"):
        fuzzcore.run("127", (X.reshape(-1, *shape), Y), corpus="d", **settings)
    shape = (784,)
    with pytest.raises(fuzzcore.InputError, match="whole numbers, but the column 'x0'"):
        fuzzcore.run("255", np.linspace(0, 9, 4 * 784).reshape(4, -1), corpus="d", **settings)
