"""A stored proof lasts only while the model stays the same, and a sweep covers a campaign."""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

import fuzzcore
from fuzzcore.target.digests import definition_digest
from support import LENET, digits, mutator_for, offering, setup_for, write

#: The class changes where the second pixel is this far above 0.8, which no seed is.
NET = """
    import os
    import torch

    class Net(torch.nn.Module):
        def forward(self, x):
            from proof_helpers import slope
            x = x.flatten(1)
            factor = slope.SLOPE + float(os.environ.get("PROOF_SLOPE", 0))
            return x + factor * (x.flip(1) - 0.8).relu()

    def box(batch):
        return Net()(torch.from_numpy(batch)).numpy()
"""
SEEDS = np.uint8([[200, 50], [50, 200], [100, 20]]).reshape(3, 1, 2)
COMMANDS = {
    "verify": lambda model, **more: fuzzcore.verify(model, SEEDS, radius="20/255", **more),
    "sweep": lambda model, **more: fuzzcore.sweep(model, SEEDS, mutator="brightness", **more),
}


def set_slope(text):
    write("proof_helpers/values.py", f"VALUE = {text}\n")
    for name in [name for name in sys.modules if name.startswith("proof_helpers")]:
        del sys.modules[name]


@pytest.fixture
def net(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setenv("PROOF_SLOPE", "0")
    write("net.py", NET)
    write("proof_helpers/__init__.py", "")
    write("proof_helpers/slope.py", "from .values import VALUE as SLOPE\n")
    set_slope(0)
    yield
    set_slope(0)


def proved(corpus):
    return [claim["proved"] for claim in fuzzcore.open(corpus).claims()]


@pytest.mark.usefixtures("net")
@pytest.mark.parametrize("change", ["file", "setting"])
@pytest.mark.parametrize(("kind", "name"), [("verify", "Net"), ("sweep", "Net"), ("sweep", "box")])
@pytest.mark.parametrize("by", ["repeating", "resume"])
def test_a_changed_model_reopens_a_proof_although_the_seeds_keep_their_answers(
    change, kind, name, by
):
    def again():
        if by == "resume":
            return fuzzcore.resume("c").claims[0]["proved"]
        return COMMANDS[kind](f"net.py:{name}", corpus="c").proved

    assert COMMANDS[kind](f"net.py:{name}", corpus="c").proved == 3
    samples = fuzzcore.open("c").summary().samples
    assert again() == 3
    assert fuzzcore.open("c").summary().samples == samples
    if change == "file":
        set_slope(100)
    else:
        os.environ["PROOF_SLOPE"] = "100"
    assert again() == 1


@pytest.mark.usefixtures("net")
def test_an_edit_of_the_model_reopens_every_proof_in_a_search_and_in_a_merge():
    fuzzcore.run("net.py:Net", SEEDS, corpus="c", norm="linf", radius="20/255", samples=20)
    for prove in COMMANDS.values():
        prove("net.py:Net", corpus="c")
    shutil.copytree("c", "old")
    shutil.copytree("c", "searched")
    assert proved("c") == [3, 3]
    set_slope(100)
    fuzzcore.resume("searched", samples=1)
    assert proved("searched") == [0, 0]
    COMMANDS["verify"]("net.py:Net", corpus="c")
    assert sorted(proved("c")) == [0, 1]
    for order in (["old", "c"], ["c", "old"]):
        fuzzcore.merge(order, "".join(order))
        assert sorted(proved("".join(order))) == [0, 1]
    fuzzcore.run("net.py:Net", SEEDS, corpus="new", norm="linf", radius="20/255", samples=20)
    fuzzcore.merge(["old", "new"], "both")
    assert proved("both") == [0, 0]


@pytest.mark.usefixtures("net")
@pytest.mark.parametrize("by", ["finished", "resume", "verify", "sweep"])
def test_a_changed_setting_of_the_model_reopens_every_proof_in_any_command(by):
    fuzzcore.run("net.py:Net", SEEDS, corpus="c", norm="linf", radius="20/255", queries=40)
    for prove in COMMANDS.values():
        prove("net.py:Net", corpus="c")
    fuzzcore.resume("c")
    assert proved("c") == [3, 3]
    os.environ["PROOF_SLOPE"] = "100"
    if by in COMMANDS:
        COMMANDS[by]("net.py:Net", corpus="c")
    else:
        fuzzcore.resume("c", **({"queries": 2} if by == "resume" else {}))
    assert sorted(proved("c")) == [0, by in COMMANDS]


def test_changed_answers_of_a_black_box_reopen_its_proofs():
    shift, seeds = np.zeros((40, 2), np.float32), np.uint8(np.c_[50:90, 150:190]).reshape(40, 1, 2)

    def model(batch):
        rows = batch.reshape(-1, 2)
        return 1e-5 * (rows + shift[(np.rint(rows[:, 0] * 255).astype(int) - 50) % 40])

    def sweep():
        fuzzcore.sweep(model, seeds, mutator="brightness:low=0,high=2/255", corpus="c")
        return fuzzcore.open("c").summary().samples

    assert [sweep(), sweep()] == [120, 120]
    shift[18, 0] = 1e-4  # This passes as the same model, but is more than rounding.
    assert [sweep(), sweep()] == [240, 240]
    shift[18, 0] = 0.1
    with pytest.raises(fuzzcore.InputError, match=r"(?s)on 1 of 40 seeds.*resume c .*--new-model"):
        sweep()


@pytest.mark.parametrize("by", ["repeating", "resume"])
def test_a_sweep_of_an_onnx_file_outlives_a_release_that_converts_it_otherwise(monkeypatch, by):
    def sweep():
        return fuzzcore.sweep(LENET, digits(), mutator="brightness", max_seeds=3, corpus="c")

    with monkeypatch.context() as release:
        release.setattr("fuzzcore.campaign.loading.definition_digest", lambda model: "1" * 64)
        assert sweep().proved == 3
    before = fuzzcore.open("c")
    assert before.header.definition_digest == "1" * 64
    samples = before.summary().samples
    if by == "resume":
        fuzzcore.resume("c")
    else:
        sweep()
    assert proved("c") == [3]
    assert fuzzcore.open("c").summary().samples == samples


def save_with_external_weights(slope, edge):
    """Write m.onnx, in which class 0 gains `slope` times the second pixel's excess over `edge`."""
    weights = {"a": [[1, 0, 0], [0, 1, 1]], "b": [0, 0, -edge], "c": [[1, 0], [0, 1], [slope, 0]]}
    nodes = [
        helper.make_node("Flatten", ["x"], ["flat"]),
        helper.make_node("Gemm", ["flat", "a", "b"], ["hidden"]),
        helper.make_node("Relu", ["hidden"], ["active"]),
        helper.make_node("MatMul", ["active", "c"], ["y"]),
    ]
    graph = helper.make_graph(
        nodes,
        "net",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["N", 1, 1, 2])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["N", 2])],
        [numpy_helper.from_array(np.float32(value), name) for name, value in weights.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    Path("m.data").unlink(missing_ok=True)
    onnx.save(model, "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    return Path("m.onnx").read_bytes()


@pytest.mark.parametrize("kind", COMMANDS)
def test_external_weights_that_change_a_seeds_answer_end_the_proofs_of_an_onnx_file(kind):
    file = save_with_external_weights(slope=0, edge=0.8)
    assert COMMANDS[kind]("m.onnx", corpus="c").proved == 3
    assert save_with_external_weights(slope=100, edge=0.78) == file
    with pytest.raises(fuzzcore.InputError, match="answers differently on 1 of 3 seeds"):
        fuzzcore.resume("c")
    assert fuzzcore.resume("c", new_model=True).claims[0]["proved"] == 2


@pytest.mark.parametrize("kind", COMMANDS)
def test_external_weights_reopen_a_proof_although_the_seeds_keep_their_answers(kind):
    file = save_with_external_weights(slope=0, edge=0.8)
    assert COMMANDS[kind]("m.onnx", corpus="c").proved == 3
    assert save_with_external_weights(slope=100, edge=0.8) == file
    assert fuzzcore.resume("c").claims[0]["proved"] == 2


def test_an_edit_to_a_loader_that_wraps_an_onnx_file_reopens_its_proofs():
    save_with_external_weights(slope=0, edge=0.8)
    loader = """
        import dataclasses, torch, fuzzcore
        from fuzzcore_plugins.loaders.onnx import OnnxFile

        class Wrapped(torch.nn.Sequential):
            def forward(self, x):
                return super().forward(x)  # first

        class Loader(OnnxFile):
            def load(self, source):
                model = super().load(source)
                return dataclasses.replace(model, module=Wrapped(model.module))

        @fuzzcore.hookimpl
        def fuzzcore_loaders():
            return {"wrapped": Loader()}
    """
    before = COMMANDS["sweep"]("m.onnx", corpus="c", plugin=write("wrap.py", loader))
    queries = fuzzcore.open("c").summary().queries
    write("wrap.py", loader.replace("# first", "* 1"))
    assert fuzzcore.resume("c").queries >= queries + before.cases


def test_the_definition_digest_covers_code_without_a_file_and_ignores_folders(
    tmp_path, monkeypatch
):
    def typed(factor):
        names = {}
        exec(f"def inner(x): return x * {factor}\ndef outer(x): return inner(x)", names)
        return definition_digest(fuzzcore.model_of(names["outer"]))

    assert typed(2) == typed(2) != typed(3)
    digests = []
    for folder in "ab":
        monkeypatch.setattr(sys, "path", [str(tmp_path / folder), *sys.path])
        write(f"{folder}/proof_extra.py", "")
        path = write(f"{folder}/net.py", "def later():\n    import proof_extra\n")
        digests.append(definition_digest(fuzzcore.Model(torch.nn.Identity(), file=path)))
    assert digests[0] == digests[1]


@pytest.mark.parametrize("spec", ["rotate:low=-4,high=4", "scale:low=0.97,high=1.03"])
def test_a_sweep_proves_only_what_a_campaign_cannot_break(spec):
    """The model fails for any image whose ink has been resampled."""
    x = np.uint8(digits()[0][:2].reshape(2, 28, 28) > 128) * 255
    x[1] = 0

    def model(batch):
        is_grey = ((batch > 0.2) & (batch < 0.8)).any((1, 2, 3))
        return np.float32(np.c_[~is_grey, is_grey])

    result = fuzzcore.sweep(model, x, mutator=spec)
    fuzzcore.run(model, x, mutator=spec, corpus="c", samples=200, rng=1)
    assert {finding.seed_index for finding in fuzzcore.open("c").findings()} == {0}
    assert [each["verdict"] for each in result.results] == ["refuted", "proved"]
    assert "that a campaign draws: multiples of 0.0" in result.claim


@pytest.mark.parametrize("fault", ["an amount", "a random axis"])
def test_a_sweep_refuses_a_list_of_cases_that_lacks_what_a_campaign_draws(fault):
    class Roll(fuzzcore.Transformation):
        def __init__(self, setup):
            super().__init__(setup, -3, 3, grain=1)

        def critical(self, image):
            return self.every_amount()[fault == "an amount" :]

        def apply(self, images, parameters):
            axes = (1 + (parameters[:, 1] > 0.5) * (fault == "a random axis")).tolist()
            steps = zip(images, parameters[:, 0].int().tolist(), axes, strict=True)
            return torch.stack([image.roll(shift, axis) for image, shift, axis in steps])

    seeds, plugin = tuple(part[:2] for part in digits()), offering(mutators={"roll": Roll})
    with pytest.raises(fuzzcore.InputError, match="none of its cases gives"):
        fuzzcore.sweep(LENET, seeds, mutator="roll", plugin=plugin)


@pytest.mark.parametrize("spec", ["rotate", "shear"])
def test_a_transformed_image_does_not_depend_on_its_batch(spec):
    image = np.random.default_rng(0).integers(0, 256, (1, 3, 32, 32), dtype=np.uint8)
    setup = setup_for(image, [0])
    mutator, seed = mutator_for(setup, spec), setup.seeds.inputs(slice(1))
    parameters = mutator.draw(200, torch.Generator().manual_seed(0))
    alone = [mutator.apply(seed, row[None]) for row in parameters]
    assert mutator.apply(seed.repeat(200, 1, 1, 1), parameters).equal(torch.cat(alone))
