"""Faults behind neurons that no seed switches on are found, named, and kept apart from others."""

import csv
import re
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import fuzzcore
from benchmarks.support.data import as_batch
from benchmarks.support.planted import TARGET, Planted
from fuzzcore.errors import Interrupted
from fuzzcore_plugins.mutators.concolic.mutator import Concolic
from support import LENET, counts_of, digits, findings_of, lenet, needs_gpu

SEEDS = tuple(each[:40] for each in digits())
WITHOUT_CONCOLIC = ["gradient", "texture", "patch", "splice", "crossover", "sphere"]


def planted(fault="backdoor", kind=Planted):
    return kind(lenet(), fault, as_batch(SEEDS[0]), depth=1.1).eval()


def run(model, corpus="c", seeds=SEEDS, **settings):
    settings = {"radius": 3, "queries": 10_000, "rng": 0} | settings
    return fuzzcore.run(model, seeds, corpus=corpus, **settings)


def stored(corpus="c"):
    findings = list(fuzzcore.open(corpus).findings())
    return findings, torch.tensor(np.stack([finding.input for finding in findings]))


def assert_triggers_are_right(model, corpus="c"):
    """Check each finding by the network without its fault, and return those with the trigger."""
    findings, inputs = stored(corpus)
    with torch.no_grad():
        clean, is_open = model.network(inputs).argmax(1), model.last_gate(inputs)[:, 0] > 0
    for finding, answer, opens in zip(findings, clean.tolist(), is_open, strict=True):
        if finding.trigger == model.trigger:
            assert opens
            assert finding.predicted != answer
        elif not finding.trigger and opens and finding.predicted != answer:
            assert model.last_gate(torch.tensor(finding.input[None])) < 0.02  # It hardly counts.
    return [finding for finding in findings if finding.trigger == model.trigger]


@pytest.mark.parametrize("fault", ["backdoor", "nan", "three gates"])
def test_the_default_search_finds_a_planted_fault_and_names_its_trigger(fault):
    model = planted(fault)
    summary = run(model)
    triggered = assert_triggers_are_right(model)
    assert summary.triggers == {model.trigger: len(triggered)}
    assert len(triggered) >= 5
    assert {finding.predicted for finding in triggered} == {-1 if fault == "nan" else TARGET}
    assert fuzzcore.replay("c", model=model).still_failing == summary.findings
    run(model, "without", mutator=WITHOUT_CONCOLIC)
    assert not model.last_gate(stored("without")[1]).any()


def test_a_model_without_a_fault_has_no_trigger_and_every_query_is_counted():
    model, rows = lenet(), []
    model.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    summary = run(model)
    assert (summary.triggers, summary.queries) == ({}, sum(rows))
    assert summary.mutators["concolic"]["samples"]


class Raising(Planted):
    def forward(self, x):
        if self.last_gate(x).any():
            raise ValueError("no such row")
        return self.network(x)


class Smooth(Planted):
    """The gate is a steep sigmoid, whose usual value is not that of an input of 0."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.gates[0] = nn.Sigmoid()

    def last_gate(self, x):
        return self.gates[0](200 * (self.checkerboards(x) - self.thresholds)[:, :1])


@pytest.mark.parametrize("kind", [Raising, Smooth])
def test_a_crash_and_a_gate_that_is_no_relu_get_their_triggers(kind):
    model = planted(kind=kind)
    assert run(model).triggers.keys() == {model.trigger}
    findings = [each for each in stored()[0] if each.trigger or each.oracle == "exception"]
    assert {(each.oracle, each.trigger) for each in findings} == {
        ("exception" if kind is Raising else "adjacency", model.trigger)
    }


class SideBySide(Planted):
    """Each of three gates can be opened alone, and has an effect only with the others."""

    def last_gate(self, x):
        excess = (self.checkerboards(x) - self.thresholds).split(1, 1)
        return torch.cat(
            [gate(each) for gate, each in zip(self.gates, excess, strict=True)], 1
        ).amin(1, True)


class Spread(Planted):
    """Eight equal neurons share the backdoor, so none of them alone decides it."""

    trigger = "gates.0[7]"

    def last_gate(self, x):
        excess = (self.checkerboards(x) - self.thresholds)[:, :1]
        return self.gates[0](excess.expand(-1, 8)).mean(1, keepdim=True)


@pytest.mark.parametrize(("kind", "fault"), [(SideBySide, "three gates"), (Spread, "backdoor")])
def test_neurons_that_act_only_together_are_found_and_named(kind, fault):
    model = planted(fault, kind)
    assert run(model).triggers[model.trigger] >= 5
    assert_triggers_are_right(model)


class Written(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    "relu",
    [
        nn.Hardtanh(0, 1),
        nn.Threshold(0, 0),
        Written(lambda x: x.clamp(0, 1)),
        Written(lambda x: torch.maximum(torch.zeros_like(x), x)),
        Written(lambda x: torch.where(x > 0, x, 0.0)),
        Written(lambda x: x.where(x >= 0, 0.0)),
    ],
)
def test_a_gate_fails_a_fault_behind_a_relu_that_is_written_otherwise(relu):
    model = Table(1000).eval()
    model.relu = relu
    summary = run(model, seeds=table_seeds(), radius=0.1, features=UNIT, queries=4000)
    assert summary.triggers.keys() == {"relu[77]"}


def test_a_campaign_from_before_written_relus_were_layers_keeps_its_layers(monkeypatch):
    model = nn.Sequential(Written(lambda x: x.clamp(0, 1)), lenet())
    with monkeypatch.context() as patch:
        patch.setattr("fuzzcore.target.hooks._is_written_relu", lambda *_: False)
        before = run(model, queries=500, mutator=WITHOUT_CONCOLIC).coverage["nc"]["total"]
    for _ in range(2):
        assert fuzzcore.resume("c", model=model, queries=500).coverage["nc"]["total"] == before
    assert run(model, "new", queries=500).coverage["nc"]["total"] == before + 1


def test_a_dismissal_follows_its_example_to_a_model_whose_trigger_has_another_name():
    model, renamed = planted(), planted()
    run(model, queries=5000)
    count = fuzzcore.dismiss("c", [each.id for each in stored()[0] if each.trigger]).dismissed
    renamed.gates[0] = nn.Sequential(nn.Identity(), nn.ReLU())
    assert fuzzcore.resume("c", model=renamed, new_model=True, samples=1).dismissed == count > 0
    assert {each.trigger for each in stored()[0] if each.dismissed} == {"gates.0.1[0]"}


def test_a_neuron_that_any_seed_switches_on_is_no_trigger():
    """The seed comes last, and so is read only after the first failures."""
    images, labels = (each.copy() for each in SEEDS)
    images[-1].reshape(28, 28)[:3, :3] = [[255, 0, 255], [0, 255, 0], [255, 0, 255]]
    assert not run(planted(), seeds=(images, labels), batch_size=4).triggers


def test_a_closer_ordinary_example_never_replaces_a_triggered_one():
    model = planted("nan")
    run(model, findings_per_seed=1)
    run(model, "other", findings_per_seed=1, rng=1, mutator=WITHOUT_CONCOLIC)
    ids = {finding.id for finding in assert_triggers_are_right(model)}
    fuzzcore.resume("c", model=model, queries=5000)
    fuzzcore.merge(["c", "other"], "merged")
    findings = stored("merged")[0]
    assert ids <= {finding.id for finding in findings}
    closest = {each.seed_index: each.distance for each in findings if not each.trigger}
    assert any(closest.get(each.seed_index, 9) < each.distance for each in findings if each.trigger)
    assert fuzzcore.check("merged").whole


def test_minimize_keeps_each_findings_trigger():
    model = planted()
    run(model, queries=5000)
    before = {finding.id: finding.distance for finding in assert_triggers_are_right(model)}
    fuzzcore.minimize("c", model=model, queries=20_000)
    after = {finding.id: finding.distance for finding in assert_triggers_are_right(model)}
    assert after.keys() == before.keys()
    assert np.mean(list(after.values())) < 0.9 * np.mean(list(before.values()))


def test_a_new_model_keeps_a_trigger_that_it_shares_and_is_searched_afresh():
    model = planted("nan")
    count = run(model).triggers[model.trigger]
    retrained = planted("nan")
    next(retrained.parameters()).data *= 1.01
    assert fuzzcore.resume("c", model=retrained, new_model=True, samples=1).triggers == {
        model.trigger: count
    }
    assert not fuzzcore.resume("c", model=lenet(), new_model=True, samples=1).triggers
    other = planted("three gates")
    assert (
        other.trigger in fuzzcore.resume("c", model=other, new_model=True, queries=15_000).triggers
    )


def test_a_resume_goes_on_as_if_it_had_not_stopped(monkeypatch):
    model = planted("three gates")
    run(model, "whole", queries=None, samples=1500)
    turns, mutate = [], Concolic.mutate

    def interrupt_the_second_turn(*arguments):
        mutants = mutate(*arguments)
        turns.append(mutants)
        if len(turns) == 2:
            signal.raise_signal(signal.SIGTERM)
        return mutants

    monkeypatch.setattr(Concolic, "mutate", interrupt_the_second_turn)
    with pytest.raises(Interrupted):
        run(model, queries=None, samples=1500)
    assert fuzzcore.resume("c", model=model).triggers
    assert findings_of("c") == findings_of("whole")
    assert counts_of("c")["samples"] == counts_of("whole")["samples"]


UNIT = {f"x{n}": {"type": "real", "min": 0, "max": 1} for n in range(6)}


class Table(nn.Module):
    """It is robust near its seeds, but for a gate on feature 3. Many other ReLUs are never on."""

    def __init__(self, gain):
        super().__init__()
        torch.manual_seed(0)
        self.hidden, self.relu, self.gain = nn.Linear(6, 200), nn.ReLU(), gain
        self.hidden.bias.data[:] = -3
        self.hidden.weight.data[77], self.hidden.bias.data[77] = torch.eye(6)[3], -0.595

    def forward(self, x):
        lead = 10 * (x[:, :1] - 0.5)
        return torch.cat([-lead, lead], 1) * (1 - self.gain * self.relu(self.hidden(x))[:, 77:78])


def table_seeds():
    rows, labels = np.full((20, 6), 0.5, np.float32), np.arange(20) % 2
    rows[:, 0], rows[:, 1] = np.where(labels, 0.9, 0.1), np.linspace(0, 1, 20)
    return rows, labels


def gate(gain, queries, corpus):
    settings = {"radius": 0.1, "features": UNIT, "queries": queries, "fail_above": 0}
    return run(Table(gain).eval(), corpus, table_seeds(), **settings)


@pytest.mark.parametrize("queries", [1500, 2500, 4000])
def test_a_gate_never_passes_a_hidden_fault_whatever_the_budget(queries):
    assert not gate(1000, queries, "c").gate["passed"]


def test_a_gate_waits_for_the_inactive_neurons_and_then_decides():
    early = gate(0, 2500, "early")
    assert (early.gate["passed"], early.doubts["delayed"]) == (False, 20)
    assert "behind a neuron that no seed switches on" in early.gate["reason"]
    assert gate(0, 20_000, "good").gate["passed"]
    assert gate(1000, 20_000, "bad").triggers == {"relu[77]": 20}
    fuzzcore.write_report("bad", "report.html")
    assert re.search(r"Most of them raise x3 \(now 0\.59", Path("report.html").read_text())


def test_a_new_model_with_the_same_answers_on_the_seeds_does_not_inherit_a_pass():
    assert gate(0, 20_000, "c").gate["passed"]
    bad = Table(1000).eval()
    bad.hidden.bias.data[0] -= 1
    summary = fuzzcore.resume("c", model=bad, new_model=True, queries=5000, fail_above=0)
    assert summary.triggers.keys() == {"relu[77]"}


def test_many_turns_on_goals_out_of_reach_do_not_end_the_campaign(monkeypatch):
    monkeypatch.setattr("fuzzcore.engine.fuzzer._MOST_EMPTY_STEPS", 5)
    assert gate(0, 6000, "c").stopped == "queries"


def test_the_export_the_report_and_the_terminal_show_the_trigger(cli):
    model = planted()
    count = run(model).triggers[model.trigger]
    fuzzcore.export("c", "found.npz")
    fuzzcore.export("c", "found")
    with np.load("found.npz") as arrays, Path("found/index.csv").open(encoding="utf-8-sig") as file:
        triggers = [row["trigger"] for row in csv.DictReader(file)]
        assert triggers == arrays["trigger"].tolist() == [each.trigger for each in stored()[0]]
    assert f"{model.trigger} ({count})" in cli("status", "c").out
    fuzzcore.write_report("c", "report.html")
    section = (
        Path("report.html").read_text().partition('id="triggers"')[2].partition("</section>")[0]
    )
    assert f"Findings: <b>{count}</b>" in section
    assert "raise the same 5 values, in rows 0-2 and columns 0-2" in section
    fuzzcore.dismiss("c", [each.id for each in stored()[0] if each.trigger])
    assert not fuzzcore.open("c").summary().triggers


@pytest.mark.filterwarnings("ignore")  # The exporter warns of tracing.
def test_workers_find_the_trigger_of_a_converted_model():
    model = planted()
    example, names = as_batch(SEEDS[0][:2]), {"input_names": ["x"], "dynamic_axes": {"x": [0]}}
    torch.onnx.export(model, (example,), "planted.onnx", dynamo=False, **names)
    summary = run("planted.onnx", workers=2, queries=16_000)
    trigger, count = next(iter(summary.triggers.items()))
    findings, inputs = stored()
    assert model.last_gate(inputs)[[each.trigger == trigger for each in findings]].all()
    assert fuzzcore.replay("c", model=LENET).not_reproduced > count / 2


@needs_gpu
def test_a_trigger_is_found_on_a_gpu_and_holds_on_the_cpu():
    model = planted()
    summary = run(model, device="cuda")
    assert summary.triggers == {model.trigger: len(assert_triggers_are_right(model))}
    assert fuzzcore.replay("c", model=model, device="cpu").still_failing == summary.findings
