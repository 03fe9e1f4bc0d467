"""`compare` weighs retrained models whose answers are neither classes nor values."""

import numpy as np
import pytest

import fuzzcore

LEFT, RIGHT, NOTHING = [2, 2, 12, 12], [18, 18, 30, 30], [18, 2, 30, 12]
IMAGES = np.random.default_rng(0).integers(100, 150, (20, 1, 32, 32), np.uint8)
IMAGES[:, 0, 0, 0] = 0  # This pixel shows whether an image has been brightened.
TRUTH = [{"boxes": [[2, 2, 12, 12 + n % 2], RIGHT], "labels": [0, 1]} for n in range(len(IMAGES))]


def fuzz(corpus, on_seeds, on_mutants=None, labels=TRUTH):
    """Fuzz a detector that gives these scores to the two objects, and to a false one."""

    def detect(batch):
        rows = [(on_mutants or on_seeds) if image[0, 0, 0] else on_seeds for image in batch]
        return [{"boxes": [LEFT, RIGHT, NOTHING], "labels": [0, 1, 1], "scores": s} for s in rows]

    settings = {"mutator": "brightness:low=0.1,high=0.2", "samples": 100, "rng": 1}
    fuzzcore.run(detect, (IMAGES, labels), corpus=corpus, task="detection", **settings)


@pytest.mark.parametrize(
    ("on_seeds", "on_mutants", "reason"),
    [
        ([0.8, 0.95, 0.2], None, "nothing is worse"),
        ([0.8, 0.95, 0.2], [0.8, 0.1, 0.2], "breaks on more seeds"),
        ([0.9, 0.1, 0.1], None, "takes the mAP on the unchanged seeds"),
        # These two keep the order of the scores, and so the mAP.
        ([0.9, 0.45, 0.1], None, "more of the label wrong for 20 seeds"),
        ([0.9, 0.9, 0.7], None, "more of the label wrong for 20 seeds"),
    ],
)
def test_a_detector_does_not_pass_by_having_less_to_lose(on_seeds, on_mutants, reason):
    fuzz("old", [0.9, 0.9, 0.1])
    fuzz("new", on_seeds, on_mutants)
    gate = fuzzcore.compare(["old", "new"], fail_if_worse=True).gate
    assert reason in gate["reason"]
    assert gate["passed"] == (reason == "nothing is worse")


def test_without_labels_nothing_says_which_model_is_better():
    fuzz("old", [0.9, 0.9, 0.1], labels=None)
    fuzz("new", [0.9, 0.1, 0.1], labels=None)
    assert "label the seeds" in fuzzcore.compare(["old", "new"], fail_if_worse=True).gate["reason"]


def test_a_segmenter_is_weighed_by_its_mean_iou():
    masks = np.zeros((20, 32, 32), np.int64)
    for number, mask in enumerate(masks):
        mask[4 : 18 + number // 2, 4:28] = 1
    images = (50 + 150 * masks[:, None]).astype(np.uint8)

    def gate(corpus, blind):
        def segment(batch):
            logits = 20 * (batch - 0.5)
            logits[..., blind] = -9
            return logits

        settings = {"mutator": "brightness:low=0.01,high=0.05", "samples": 100, "rng": 1}
        fuzzcore.run(segment, (images, masks), corpus=corpus, task="segmentation", **settings)
        return fuzzcore.compare(["old", corpus], fail_if_worse=True).gate

    gate("old", slice(4, 6))
    assert gate("alike", slice(26, 28))["passed"]
    assert gate("better", slice(0))["passed"]
    assert "on the unchanged seeds from" in gate("worse", slice(4, 12))["reason"]
