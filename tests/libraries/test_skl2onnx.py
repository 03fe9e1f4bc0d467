"""A classifier from skl2onnx has the classes of its estimator, and gives the same answers."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import fuzzcore
from fuzzcore.corpus.state import CorpusState
from fuzzcore.corpus.storage.access import snapshot
from fuzzcore_plugins.loaders.onnx import OnnxFile

skl2onnx = pytest.importorskip("skl2onnx")

pytestmark = pytest.mark.filterwarnings("ignore")

ESTIMATORS = {
    "mlp": lambda: MLPClassifier((8,), random_state=0),
    "forest": lambda: RandomForestClassifier(7, random_state=0),
    "svc": SVC,
    "svc with probabilities": lambda: SVC(probability=True, random_state=0),
    "svc with a score for each pair": lambda: SVC(decision_function_shape="ovo"),
    "pipeline": lambda: make_pipeline(StandardScaler(), LogisticRegression()),
    "ridge": RidgeClassifier,
}


@pytest.mark.parametrize("zipmap", [True, False])
@pytest.mark.parametrize("classes", [[10, 2, 7], ["pear", "Apple", "fig"], [5, 3, 3]], ids=str)
@pytest.mark.parametrize("name", ESTIMATORS)
def test_every_seed_gets_the_class_that_the_estimator_predicts(name, classes, zipmap):
    random = np.random.default_rng(0)
    x = random.normal(size=(150, 4)).astype(np.float32)
    labels = np.take(classes, (x[:, :3] + random.normal(size=(150, 3))).argmax(1))
    estimator = ESTIMATORS[name]().fit(x, labels)
    onnx.save(skl2onnx.to_onnx(estimator, x[:1], options={"zipmap": zipmap}), "m.onnx")

    model, predicted = OnnxFile().load("m.onnx"), estimator.predict(x)
    assert model.black_box == (name != "mlp")
    for output in model.module(torch.from_numpy(x)).values():
        columns = output.argmax(1) if output.is_floating_point() else output
        assert [model.classes[column] for column in columns] == list(map(str, predicted))
    assert fuzzcore.run("m.onnx", (x, predicted), corpus="c", samples=1).seeds == len(x)


def test_an_oracle_with_a_tolerance_gets_an_svms_own_probabilities():
    random = np.random.default_rng(0)
    x = random.normal(size=(150, 4)).astype(np.float32)
    labels = (x[:, 0] + random.normal(size=150) > 0.7).astype(int)
    estimator = SVC(probability=True, class_weight="balanced", random_state=0).fit(x, labels)
    onnx.save(skl2onnx.to_onnx(estimator, x[:1]), "m.onnx")
    probabilities, oracle = estimator.predict_proba(x), "metamorphic:tolerance=0.1"
    assert (probabilities.argmax(1) != estimator.predict(x)).any()
    fuzzcore.run("m.onnx", x, corpus="c", samples=1, oracle=oracle)
    with snapshot(Path("c")) as records:
        scores = CorpusState.read(records).table.scores
    np.testing.assert_allclose(scores, probabilities, atol=1e-3)
    with pytest.raises(fuzzcore.InputError, match="cannot be judged in one campaign"):
        fuzzcore.run("m.onnx", x, corpus="d", samples=1, oracle=[oracle, "label"])
