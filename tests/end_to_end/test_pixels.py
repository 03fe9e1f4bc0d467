"""The model gets the pixels that it is meant to get, and an exported image gives them back."""

import csv
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import fuzzcore
from fuzzcore.corpus.schema.migrations import _frame
from fuzzcore.corpus.storage.records import encode
from support import LENET, Around, digits, findings_of, overwrite, seeds_from

X, Y = (part[:40] for part in digits())
COLOURS = (
    np.random.default_rng(0).integers(0, 256, (80, 1, 1, 3), np.uint8).repeat(4, 1).repeat(4, 2)
)
IS_RED = (COLOURS[:, 0, 0, 0] > COLOURS[:, 0, 0, 1]).astype(int)


class Redness(nn.Module):
    """Says whether an image has more red than green. `red` is the number of that channel."""

    def __init__(self, red):
        super().__init__()
        self.linear = nn.Linear(48, 2, bias=False).requires_grad_(False)
        weights = self.linear.weight.zero_().view(2, 3, 16)
        weights[0, 1] = weights[1, red] = 1

    def forward(self, x):
        return self.linear(x.flatten(1))


def run(model, seeds=(COLOURS, IS_RED), corpus="c", **settings):
    return fuzzcore.run(model, seeds, corpus=corpus, **{"samples": 300, "rng": 1} | settings)


def test_bgr_gives_the_campaign_of_the_same_model_in_rgb():
    run(Redness(2), bgr=True, mean=[0, 0.1, 0.2], mutator="brightness:low=-0.5,high=0.5")
    run(Redness(0), corpus="rgb", mean=[0.2, 0.1, 0], mutator="brightness:low=-0.5,high=0.5")
    assert findings_of("c") == findings_of("rgb") != []
    assert fuzzcore.replay("c", model=Redness(2)).not_reproduced == 0


def test_a_proof_covers_the_swap():
    results = [
        fuzzcore.verify(Redness(red), (COLOURS[:12], IS_RED[:12]), bgr=bool(red), radius=0.1)
        for red in (0, 2)
    ]
    assert 0 < results[0].proved == results[1].proved < results[1].seeds == 12


def test_the_refusal_of_swapped_channels_names_the_flag():
    with pytest.raises(fuzzcore.InputError, match="Pass --bgr: then it gets 100%"):
        run(Redness(2))
    with pytest.raises(fuzzcore.InputError, match="Leave --bgr out"):
        run(Redness(0), bgr=True)
    with pytest.raises(fuzzcore.InputError, match="three channels"):
        run(LENET, (X, Y), bgr=True)


def test_a_second_model_must_state_its_own_order():
    with pytest.raises(fuzzcore.InputError, match="bgr=false"):
        run(Redness(2), bgr=True, against=[Redness(0)])
    summary = run(Redness(2), bgr=True, against=[{"model": Redness(0), "bgr": "false"}])
    assert (summary.seeds, summary.findings) == (80, 0)


def test_replay_asks_for_the_order_of_a_model_with_other_preprocessing():
    findings = run(Redness(2), bgr=True).findings
    with pytest.raises(fuzzcore.InputError, match="--no-bgr"):
        fuzzcore.replay("c", model=Redness(0), mean=0)
    assert fuzzcore.replay("c", model=Redness(0), mean=0, bgr=False).still_failing == findings > 0


def test_a_model_that_scales_by_its_batchs_range_gets_only_findings_that_fail_alone(caplog):
    model = Around(before=lambda x: (x - x.min()) / (x.max() - x.min()))
    run(model, (X, Y), mutator=["contrast:low=0.02", "fog", "rotate"], samples=1500)
    assert "without the other rows of its batch" in caplog.text
    findings = list(fuzzcore.open("c").findings())
    assert findings
    assert all(model(torch.tensor(f.input[None])).argmax() == f.predicted for f in findings)
    assert fuzzcore.replay("c", model=model).still_failing == len(findings)


@pytest.mark.parametrize(("k", "output"), [(1, None), (3, None), (3, "0"), (3, "1")])
def test_the_highest_scores_alone_are_not_taken_for_those_of_the_classes(k, output):
    with pytest.raises(fuzzcore.InputError, match="only its highest scores"):
        run(Around(after=lambda y: y.topk(k)), X, output=output)


def test_the_advice_for_a_background_class_works(cli):
    class WithBackground(nn.Module):
        def forward(self, x):
            return -(x.flatten(1).mean(1, keepdim=True) * 255 - torch.arange(-1, 50)).abs()

    y = np.arange(40)
    seeds = np.broadcast_to(y[:, None, None], (40, 4, 4)).astype(np.uint8), y
    with pytest.raises(fuzzcore.InputError, match=r"--classes=-1\.\.49"):
        run(WithBackground(), seeds)
    assert run(WithBackground(), seeds, classes="-1..49").seeds == 40


@pytest.mark.parametrize(
    ("flags", "size"),
    [
        ({"resize": 35, "crop": 28}, (35, 35)),
        ({"size": "31x40", "crop": 28}, (40, 31)),
        ({"crop": 28}, (28, 28)),
        ({}, (28, 28)),
    ],
)
def test_an_exported_image_comes_back_unchanged_with_the_same_flags(flags, size):
    run(LENET, (np.pad(X, [(0, 0), (4, 4), (6, 7)]) if flags else X, Y), radius=5, **flags)
    fuzzcore.export("c", "out")
    with Path("out/index.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    inputs = {finding.id: finding.input for finding in fuzzcore.open("c").findings()}
    assert {Image.open(Path("out", row["file"])).size for row in rows} == {size}
    for row, seed in zip(rows, seeds_from("out", **flags).compact, strict=True):
        np.testing.assert_array_equal(seed, np.rint(inputs[row["id"]] * 255))


def test_exported_findings_can_be_ranked_and_measured_although_all_are_wrong():
    findings = run(LENET, (X, Y), radius=5).findings
    fuzzcore.export("c", "out")
    with pytest.raises(fuzzcore.InputError, match=r"(?s)gets none.*--force"):
        fuzzcore.rank(LENET, "out")
    ranking = fuzzcore.rank(LENET, "out", force=True).ranking
    assert [row["predicted"] != row["label"] for row in ranking] == [True] * findings
    assert fuzzcore.coverage(LENET, "out", force=True).inputs == findings
    with pytest.raises(fuzzcore.InputError, match="gets none"):
        run(LENET, "out", corpus="d", force=True)


@pytest.mark.parametrize(
    ("model", "typed", "frame"),
    [
        ("net.onnx", {}, (224, 224, 0, 0)),
        ("net.py:build", {"resize": "256", "crop": "224x224"}, (256, 256, 16, 16)),
        ("timm:resnet18", {"size": "230x240", "crop": "224x224"}, (230, 240, 3, 8)),
        ("timm:resnet18.a1_in1k", {}, None),
        ("hf:microsoft/resnet-50", {}, None),
    ],
)
def test_a_corpus_of_format_1_gets_the_frame_that_its_flags_imply(model, typed, frame):
    header = {"space": {"shape": [3, 224, 224]}, "settings": {"mean": [0.5]}}
    assert _frame(header | {"model": model, "intake": typed}) == frame


def test_no_png_is_written_for_a_library_model_whose_frame_was_not_stored():
    run(LENET, (X, Y), radius=5)
    header = replace(fuzzcore.open("c").header, model="timm:resnet18", frame=None)
    for key, record in header.records().items():
        overwrite("c", key.encode(), encode(key.encode(), record))
    with pytest.raises(fuzzcore.InputError, match="resume CORPUS"):
        fuzzcore.export("c", "out")
    assert not list(Path("out").rglob("*.png"))
    assert fuzzcore.export("c", "out.npz") > 0


def test_a_hugging_face_model_without_a_processor_needs_a_mean_and_a_std():
    import transformers

    torch.manual_seed(0)
    sizes = {"image_size": 4, "patch_size": 2, "hidden_size": 8, "intermediate_size": 8}
    config = transformers.ViTConfig(num_hidden_layers=1, num_attention_heads=1, **sizes)
    transformers.ViTForImageClassification(config).save_pretrained("m")
    for given in ({}, {"mean": 0.5}):
        with pytest.raises(fuzzcore.InputError, match="--mean and --std"):
            run("m", COLOURS, **given)
    with pytest.raises(fuzzcore.InputError, match="m,mean=A:B:C"):
        run(Redness(0), against="m")
    assert run("m", COLOURS, mean=0.5, std=0.5, samples=10).samples


def test_nearly_blank_images_are_refused_before_they_fill_the_memory():
    Path("one").mkdir(), Path("many").mkdir()
    Image.new("1", (9000, 9000)).save("one/a.png")
    with pytest.raises(fuzzcore.InputError, match=r"to 81,000,000 pixels.*100 for each byte"):
        seeds_from("one", size=32)
    Image.new("1", (3000, 3000)).save("many/a.png")
    for number in range(40):
        Path(f"many/{number}.png").hardlink_to("many/a.png")
    with pytest.raises(fuzzcore.InputError, match="and 40 more expand"):
        seeds_from("many")
    assert len(seeds_from("many", size=32, max_seeds=2).compact) == 2
