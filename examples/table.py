"""Fuzz a scikit-learn model of a table: which small changes to a loan application flip the answer?

It needs `pip install scikit-learn`.
"""

import tempfile
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression

import fuzzcore

# The columns, in the order that the model takes them. Every mutant keeps to this description.
features = {
    "age": {"type": "integer", "min": 18, "max": 70, "frozen": True},
    "income": {"type": "real", "min": 10, "max": 120},
    "open_loans": {"type": "integer", "min": 0, "max": 20},
}

# Made-up applications, and a model that learns the rule behind them.
rng = np.random.default_rng(0)
age, income, loans = rng.integers(18, 71, 500), rng.uniform(10, 120, 500), rng.integers(0, 21, 500)
rows = np.column_stack([age, income, loans]).astype(np.float32)
decisions = np.where(income > 20 + 4 * loans, "granted", "refused")
model = LogisticRegression(max_iter=1000).fit(rows, decisions)

with tempfile.TemporaryDirectory() as folder:
    corpus = Path(folder, "corpus")
    summary = fuzzcore.run(
        model,
        (rows[:100], decisions[:100]),
        corpus=corpus,
        features=features,
        norm="linf",
        radius=0.06,  # each feature may move by 6% of its range
        samples=3000,
        rng=1,
    )
    findings = list(fuzzcore.open(corpus).findings())
    classes = fuzzcore.open(corpus).class_names()

print(f"{summary.seeds_broken} of {summary.seeds} decisions can be flipped.")
for finding in findings[:3]:
    print(f"Row {finding.seed_index} is {classes[finding.predicted]} after {finding.steps}.")
