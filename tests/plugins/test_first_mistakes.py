"""The usual mistakes in a first plugin. The message for each says what to write instead."""

import textwrap
from pathlib import Path

import pytest

from support import RUN, write

IMPORTS = "import random, numpy as np, torch, fuzzcore\n"
HOOK = "\n@fuzzcore.hookimpl\ndef fuzzcore_{}s(): return {{'mine': Mine}}"
MUTATE = "def mutate(self, parents, step):\n    x = parents.inputs\n    "
INIT = "def __init__(self, setup): super().__init__(setup, 0.5, 2)\n"
APPLY = "def apply(self, images, parameters): "
JUDGE = "def judge(self, trial):\n    wrong = trial.predicted != trial.labels\n    "


@pytest.fixture
def attempt(cli):
    """Return a function that runs a campaign with a subclass of `base` that has this body."""

    def run(base, body, hook=HOOK):
        kind = "oracle" if base == "Oracle" else "mutator"
        source = f"{IMPORTS}class Mine(fuzzcore.{base}):\n{textwrap.indent(body, '    ')}\n"
        flags = "--plugin", write("mine.py", source + hook.format(kind)), f"--{kind}", "mine"
        return cli(*RUN, *flags, "--max-seeds", 20, "--samples", 300)

    return run


@pytest.mark.parametrize(
    ("hook", "cure"),
    [
        ("", '`def fuzzcore_oracles(): return {"mine": Mine}`'),
        (HOOK.replace("@fuzzcore.hookimpl", ""), "Put that line above fuzzcore_oracles."),
        (HOOK.replace("{}s", "{}"), "Did you mean fuzzcore_oracles?"),
        (HOOK.replace("Mine", "Mine()"), "Offer the class itself"),
        (HOOK.replace("{{'mine': Mine}}", "[Mine]"), '`return {"name": MyOracle}`'),
        (HOOK.replace("{}s", "mutators"), "mine.py offers 'mine' in fuzzcore_mutators."),
    ],
)
def test_a_wrong_hook(attempt, hook, cure):
    result = attempt("Oracle", JUDGE + "return fuzzcore.Verdict(wrong)", hook)
    assert (result.code, cure in result.err) == (2, True), result.err


@pytest.mark.parametrize(
    ("base", "body", "cure"),
    [
        ("Mutator", f"def __init__(self, most=2): pass\n{MUTATE}", "(self, setup, *, most=...)"),
        ("Mutator", f"def __init__(self): pass\n{MUTATE}", "`def __init__(self, setup)`"),
        ("Mutator", "def forward(self, x): pass", "Define `mutate(self, parents, step)`"),
        ("Oracle", "claim = 'holds'", "Define `judge(self, trial)`"),
        ("Transformation", f"def __init__(self, setup): pass\n{APPLY}pass", "(setup, low, high)"),
        ("Transformation", f"{INIT.replace(', 0.5, 2', '')}{APPLY}pass", "(setup, low, high)"),
        ("Oracle", f"reads = ('values')\n{JUDGE}", 'reads = ("values",)'),
    ],
)
def test_a_wrong_class_is_refused_before_anything_is_written(attempt, base, body, cure):
    result = attempt(base, body)
    assert (result.code > 1, cure in result.err) == (True, True), result.err
    assert not Path("c").exists()


@pytest.mark.parametrize(
    ("base", "body", "cure"),
    [
        ("Mutator", MUTATE + "x += 1", "`return`"),
        ("Mutator", MUTATE + "return x.numpy()", "torch.from_numpy"),
        ("Mutator", MUTATE + "return list(x)", "torch.stack"),
        ("Mutator", MUTATE + "return (255 * x).byte()", "from 0 to 1"),
        ("Mutator", MUTATE + "return x.permute(0, 2, 3, 1)", "channels first"),
        ("Mutator", MUTATE + "return (x - 1).sqrt()", "a root"),
        ("Mutator", MUTATE + "return fuzzcore.Mutants(x, notes=x[:, 0, 0])", "Set note_size"),
        ("Mutator", MUTATE + "return parents.clone()", "the tensor parents.inputs"),
        ("Mutator", MUTATE + "return parents + 1", "such as parents.inputs"),
        ("Mutator", MUTATE + "return x + step.rng.normal()", "generator=step.rng"),
        ("Mutator", MUTATE + "return x + self.setup.radius", "self.setup = setup"),
        ("Mutator", MUTATE + "return x.view(-1, 11, 13)", "line 5 of mine.py: `return x.view("),
        ("Mutator", "def mutate(self, x): pass", "as `mutate(self, parents, step)`"),
        ("Transformation", f"{INIT}{APPLY}return images * parameters[:, 0]", "[:, None, None"),
        ("Transformation", f"{INIT}{APPLY}return images * float(parameters[:, 0])", "loop over"),
        ("Transformation", f"{INIT}{APPLY}return images[:, 0]", "Have `apply` return"),
        ("Oracle", JUDGE + "return wrong", "Return fuzzcore.Verdict(failed)"),
        ("Oracle", JUDGE + "return fuzzcore.Verdict(wrong.float())", "comparison"),
        ("Oracle", JUDGE + "return fuzzcore.Verdict(wrong[:, None])", ".squeeze(1)"),
        ("Oracle", JUDGE + "return fuzzcore.Verdict(bool(wrong.any()))", "whole batch"),
        ("Oracle", JUDGE + "return fuzzcore.Verdict(wrong and wrong)", "Use &, |"),
        ("Oracle", JUDGE + "return fuzzcore.Verdict(wrong, outcome=wrong * 1.0)", ".long()"),
        ("Oracle", JUDGE + "return trial.predictions", "Did you mean 'predicted'?"),
        ("Oracle", JUDGE + "return fuzzcore.Verdict(trial.peaks > 9)", 'reads = ("peaks",)'),
    ],
)
def test_a_wrong_method_ends_the_campaign(attempt, base, body, cure):
    result = attempt(base, body)
    assert (result.code, cure in result.err) == (3, True), result.err


@pytest.mark.parametrize(
    ("base", "body", "cure"),
    [
        ("Mutator", MUTATE + "return x + torch.rand_like(x) / 9", "torch's global generator"),
        ("Mutator", MUTATE + "return x + np.random.rand() / 9 + 0.1", "NumPy's global generator"),
        ("Mutator", MUTATE + "return x + random.random() / 9 + 0.1", "generator=step.rng"),
        ("Transformation", f"{INIT}{APPLY}return images * torch.rand_like(images)", "manual_seed"),
        ("Transformation", f"{INIT}{APPLY}return images * 255", "divide levels by 255"),
        (
            "Oracle",
            JUDGE + "return fuzzcore.Verdict(~wrong, severity=-trial.distances)",
            "severity below 0",
        ),
    ],
)
def test_a_mistake_that_raises_nothing_gets_one_warning(attempt, base, body, cure):
    result = attempt(base, body)
    assert (result.code, result.err.count(cure)) == (0, 1), result.err


def test_a_correct_transformation_gets_no_warning(attempt):
    body = f"{INIT}{APPLY}return images ** parameters[:, 0, None, None, None]"
    result = attempt("Transformation", body)
    assert (result.code, "the mutator" in result.err) == (0, False)
