"""The mutator `latent`, with the model of --generator."""

import html
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from onnxruntime.quantization import quantize_dynamic
from torch import nn

import fuzzcore
from fuzzcore.corpus.state import ComponentState
from fuzzcore.corpus.storage.records import encode
from fuzzcore_plugins.loaders.onnx import OnnxFile
from support import (
    DENSE,
    LENET,
    SEEDS,
    counts_of,
    digits,
    findings_of,
    onnx_scores,
    overwrite,
    write,
)
from support_generators import Then, export, linear_decoder

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

DOCS = Path(__file__).parents[2] / "docs"
#: The linear decoder is blurry and the demo's model robust, so these limits are wide.
WIDE = "latent:limit=2,fit=0.45"
RUN = ("run", LENET, SEEDS, "-o", "c", "--max-seeds", 40, "--rng", 1, "--samples", 600)
LATENT = (*RUN, "--mutator", WIDE, "--generator")
REVIEW = "A person should check the labels of the findings of 'latent'"
DECODER_FILE = """
    import torch
    layer = torch.nn.Linear(48, 784)
    layer.load_state_dict(torch.load({weights!r}))
    def decode(codes):
        return {gain} * layer(torch.from_numpy(codes)).detach().numpy()
"""


def run(generator, corpus="c", model=LENET, seeds=SEEDS, **settings):
    usual = {"mutator": WIDE, "max_seeds": 40, "rng": 1, "samples": 600}
    return fuzzcore.run(model, seeds, corpus=corpus, generator=generator, **usual | settings)


def excluded(corpus="c", name="latent"):
    return fuzzcore.open(corpus).header.components.mutators[name].excluded


def assert_misclassified(corpus, model=LENET):
    findings = list(fuzzcore.open(corpus).findings())
    predicted = onnx_scores(model, np.stack([f.input for f in findings])).argmax(1)
    assert predicted.tolist() == [f.predicted for f in findings]
    assert all(f.predicted != f.label and f.region == "transform" for f in findings)


def write_decoder(gain=1):
    torch.save(linear_decoder()[0].state_dict(), "layer.pt")
    write("decoder.py", DECODER_FILE.format(weights=str(Path("layer.pt").resolve()), gain=gain))


def test_an_autoencoder_finds_failures_of_lenet5_that_replay_without_it(data, cli):
    torch.manual_seed(0)
    x = torch.tensor(np.load(data / "mnist/train10k.npz")["x"]).flatten(1) / 255
    encoder = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 24))
    decoder = nn.Sequential(nn.Linear(24, 256), nn.ReLU(), nn.Linear(256, 784), nn.Sigmoid())
    optimiser = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], 3e-3)
    for batch in torch.randint(len(x), (1200, 128)):
        optimiser.zero_grad()
        nn.functional.binary_cross_entropy(decoder(encoder(x[batch])), x[batch]).backward()
        optimiser.step()
    model = data / "mnist/models/deephunter_lenet5.onnx"
    seeds, file = data / "mnist/mul2_inputs1000.npz", export(decoder, Path("decoder.onnx"), 24)
    summary = run(file, model=model, seeds=seeds, mutator="latent", max_seeds=200, samples=8000)
    assert summary.seeds_broken >= 15
    assert len(excluded()) < 80
    assert_misclassified("c", model)
    file.unlink()
    assert fuzzcore.replay("c").still_failing == summary.findings


def test_every_command_but_resume_works_without_the_generator(cli):
    file = export(linear_decoder(), Path("decoder.onnx"))
    flags = "--max-seeds", 150, "--samples", 3000
    summary = cli(*LATENT, file, *flags, "--json").json
    assert_misclassified("c")
    before = findings_of("c")
    shutil.copytree("c", "copy")
    file.unlink()
    assert fuzzcore.replay("c").still_failing == summary["findings"]
    assert fuzzcore.minimize("c").improved == 0  # A blend with the seed is no decoding.
    assert findings_of("c") == before
    for command in ("export c -o out", "report c -o r.html", "check c", "compare c copy"):
        assert cli(*command.split()).code == 0, command
    assert fuzzcore.harden("c", "hard.onnx", method="finetune", steps=2).trained_on["findings"]
    for text in (html.unescape(Path("r.html").read_text()), cli("status", "c").out):
        assert "in the latent space by up to 2 standard deviations" in text
        assert REVIEW in text
    assert "--generator decoder.onnx" in Path("r.html").read_text()
    result = cli("resume", "c", "--samples", 10)
    assert result.code == 2
    assert "the search needs its generator, decoder.onnx" in result.err


@pytest.mark.parametrize("black_box", [False, True])
@pytest.mark.parametrize("form", ["module", "function", "quantised"])
def test_it_searches_with_and_without_gradients_and_counts_every_query(form, black_box):
    decoder, rows = linear_decoder(), []
    generator = decoder
    if form == "function":

        def generator(codes):
            return decoder(torch.from_numpy(codes)).detach().numpy()

    elif form == "quantised":  # Only onnxruntime runs it.
        quantize_dynamic(export(linear_decoder(), "float.onnx"), generator := "int8.onnx")
    model = load(LENET)
    model.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    mutator = f"{WIDE},size=48,fit_steps=30"
    summary = run(generator, model=model, mutator=mutator, black_box=black_box, max_seeds=20)
    assert summary.seeds_broken >= 5
    assert summary.queries == sum(rows)
    assert_misclassified("c")


def load(path):
    return OnnxFile().load(str(path)).module


def test_findings_lie_within_the_limit_of_the_seeds_codes():
    decoder = linear_decoder(16)
    decoder[0].weight.data *= 0.1  # Nothing is clipped, so a code can be solved for exactly.
    decoder[0].bias.data[:] = 0.5
    torch.manual_seed(0)
    codes = torch.randn(60, 16) * torch.linspace(0.3, 1, 16)
    x, weight = decoder(codes).detach(), decoder[0].weight.detach()
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 2))
    model[1].weight.data = torch.stack([-weight[:, 3], weight[:, 3]]) * 100
    model[1].bias.data = -0.5 * model[1].weight.data.sum(1)
    run(decoder, model=model, seeds=x.numpy(), mutator="latent:limit=0.4", max_seeds=None)
    findings = list(fuzzcore.open("c").findings())
    changes = torch.tensor(np.stack([f.input - f.seed for f in findings])).flatten(1)
    moves = torch.linalg.lstsq(weight, changes.T).solution.T / codes.std(0)
    assert 0.2 < moves.norm(dim=1).max() <= 0.41
    # The class is the sign of one value of the code, so the breakable seeds are known.
    gaps, broken = (codes[:, 3] / codes[:, 3].std()).abs(), {f.seed_index for f in findings}
    assert {*(gaps < 0.35).nonzero()[:, 0].tolist()} <= broken
    assert gaps[list(broken)].max() < 0.41


def test_a_code_stops_well_short_of_a_seed_of_another_class():
    torch.manual_seed(0)
    x = torch.cat([0.2 + 0.1 * torch.rand(20, 2), 0.7 + 0.1 * torch.rand(20, 2)])
    model, identity = nn.Linear(2, 2), nn.Linear(2, 2)
    model.weight.data, model.bias.data = torch.tensor([[0.0, 0], [5, 5]]), torch.tensor([5.0, 0])
    identity.weight.data = torch.eye(2)
    summary = run(identity, model=model, seeds=x.numpy(), mutator="latent:limit=100")
    assert (summary.findings, summary.seeds_tried) == (0, 40)


@pytest.mark.parametrize(("scale", "shift"), [(0.01, 0), (100, 0), (1, 3)])
def test_the_scale_of_the_codes_does_not_matter(scale, shift):
    usual = run(linear_decoder(), "usual")
    other = run({"model": linear_decoder(scale=scale, shift=shift), "std": 1})
    assert excluded() == excluded("usual")
    assert abs(other.seeds_broken - usual.seeds_broken) <= 1 < usual.seeds_broken


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (lambda x: x.movedim(1, 3), {}),
        (lambda x: x.flatten(1), {}),
        (lambda x: {"image": x, "other": x.sum(1)}, {"output": "image"}),
        (lambda x: 2 * x - 1, {"mean": 0.5, "std": 0.5}),
        (lambda x: 255 * x, {"std": "1/255"}),
    ],
)
def test_other_layouts_and_declared_ranges_give_the_same_result(function, options):
    usual = run(linear_decoder(), "usual")
    other = run({"model": Then(linear_decoder(), function), **options})
    assert (other.seeds_broken, excluded()) == (usual.seeds_broken, excluded("usual"))


def test_a_colour_dcgan_may_put_its_channels_last_and_blue_first():
    torch.manual_seed(0)
    decoder = nn.Sequential(nn.ConvTranspose2d(6, 3, 8), nn.Sigmoid())
    x = decoder(torch.randn(20, 6, 1, 1)).detach().numpy()
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 3))
    generator = {"model": Then(decoder, lambda x: x.flip(1).movedim(1, 3)), "bgr": True}
    summary = run(generator, model=model, seeds=x, mutator="latent:fit=0.01")
    assert (summary.seeds_tried, excluded()) == (20, [])


@pytest.mark.parametrize(
    ("function", "phrase"),
    [
        (lambda x: 2 * x.clamp(0, 1) - 1, "mean=0.5,std=0.5"),
        (lambda x: 255 * x, "std=1/255"),
        (lambda x: x[..., :14, :14], "1x14x14"),
        (lambda x: x.repeat(1, 3, 1, 1), "3x28x28"),
        (lambda x: x + 0.1 * torch.rand_like(x), "differently in another call"),
        (lambda x: x.clamp(0.9, 1), "reproduces only 0 of the 40 seeds"),
        (lambda x: x * torch.nan, "reproduces only 0 of the 40 seeds"),
    ],
)
def test_a_generator_that_does_not_give_inputs_like_the_seeds_is_refused(function, phrase):
    with pytest.raises(fuzzcore.InputError, match=phrase):
        run(Then(linear_decoder(), function))
    assert not Path("c").exists()


def test_the_default_preset_searches_the_codes_of_a_generator_beside_the_ball(cli):
    summary = cli(*RUN, "--generator", export(linear_decoder(), "decoder.onnx"), "--json").json
    assert summary["mutators"]["latent"]["samples"]
    assert summary["mutators"]["gradient"]["samples"]


def test_a_decoding_that_jumps_to_a_seed_of_another_class_is_no_finding():
    images, labels = (each[:40] for each in digits())
    codebook, decoder = torch.tensor(images).flatten(1) / 255, linear_decoder()

    class Snapping(nn.Module):
        def forward(self, codes):
            smooth = decoder(codes).flatten(1)
            # Every other narrow band of codes decodes to the first seed.
            is_jump = (1000 * codes[:, :1]).sin() > 0.5
            return smooth + (codebook[0] - smooth).detach() * is_jump

    size = decoder[0].in_features
    summary = run(Snapping(), seeds=(images, labels), mutator=f"latent:size={size},fit=0.6")
    assert summary.rejected
    first = codebook[0].numpy()
    assert not any(np.allclose(f.input.ravel(), first) for f in fuzzcore.open("c").findings())


def test_wrong_uses_are_refused_with_the_cure(refused):
    file = export(linear_decoder(), "decoder.onnx")
    write_decoder()
    refused([*RUN, "--preset", "mul2", "--generator", file], "no effect", "--mutator latent")
    refused([*RUN, "--mutator", "latent"], "there is none", "--generator MODEL")
    refused([*LATENT, file, "--generator", file], "at most 1")
    refused([*LATENT, f"{file},size=48"], "takes no size=")
    refused([*LATENT, DENSE], "not codes")
    refused([*LATENT, file, "--max-seeds", 1], "more seeds")
    refused([*RUN, "--mutator", "latent:size=5", "--generator", file], "codes of 48 values")
    refused([*RUN, "--mutator", "latent:size=5", "--generator", "decoder.py:decode"], "size=N")
    refused([*LATENT, "decoder.py:decode"], "does not say how many", "size=N")


def test_seeds_that_are_not_reproduced_give_no_findings_and_hold_back_a_gate(caplog):
    x, y = (each[:40].copy() for each in digits())
    x[:4, :6] = x[:4, -3:] = 255  # No decoding has such bars.
    seeds, tight = (x, y), "latent:limit=0.001,fit=0.45"
    model = nn.Sequential(Then(nn.Identity(), lambda x: x * inner_mask()), load(LENET))
    run(linear_decoder(), "wide", model, seeds)
    assert set(excluded("wide")) >= {0, 1, 2, 3}
    assert not {f.seed_index for f in fuzzcore.open("wide").findings()} & set(excluded("wide"))
    mutators = [tight, "brightness:low=-0.01,high=0.01"]
    summary = run(
        linear_decoder(), "c", model, seeds, mutator=mutators, samples=8000, fail_above=0.08
    )
    count = len(excluded())
    assert f"{count} of {summary.seeds} seeds are left out" in caplog.text
    assert f"'latent' cannot search {count} of the seeds" in summary.claim
    assert (summary.seeds_broken, summary.doubts["excluded"]) == (0, count)
    assert not summary.gate["passed"]
    assert "whatever the budget" in summary.gate["reason"]
    assert summary.gated((count + summary.seeds_skipped + 0.5) / 40).gate["passed"]


def inner_mask():
    mask = torch.zeros(28, 28)
    mask[6:-3] = 1
    return mask


def last_value_classifier():
    """Return a model for which a row of four values is of class 1 if its last is above 0.5."""
    model = nn.Linear(4, 2)
    model.weight.data = torch.tensor([[0.0, 0, 0, 0], [0, 0, 0, 50]])
    model.bias.data = torch.tensor([25.0, 0])
    return model


def capped_decoder(most):
    """Return a decoder that can give any row of four values whose last is below `most`."""
    layer = nn.Linear(4, 4)
    layer.weight.data = torch.eye(4)
    return Then(layer, lambda x: x.sigmoid() * torch.tensor([1, 1, 1, most]))


def test_a_seed_whose_decoding_already_fails_gives_no_finding(caplog):
    torch.manual_seed(0)
    x = torch.rand(30, 4)
    x[:, 3] = torch.where(torch.arange(30) < 10, 0.52, 0.3)
    # Its last value never reaches 0.5, so the first ten seeds are reproduced in the other class.
    decoder = capped_decoder(0.49)
    summary = run(decoder, model=last_value_classifier(), seeds=x.numpy(), mutator="latent")
    assert (summary.findings, excluded()) == (0, list(range(10)))
    assert "already fails on its reproduction of 10" in caplog.text


def test_a_gate_does_not_pass_on_a_search_by_bare_labels():
    lenet = load(LENET)
    summary = run(
        linear_decoder(),
        model=lambda x: lenet(torch.from_numpy(x)).argmax(1).numpy(),
        mutator="latent:limit=0.001,fit=0.6",
        max_seeds=10,
        fail_above=0.5,
    )
    assert summary.doubts["label_only"] > 5
    assert not summary.gate["passed"]


@pytest.mark.parametrize("black_box", [False, True])
def test_a_table_is_decoded_in_its_own_units_and_a_regression_replays(black_box):
    torch.manual_seed(0)
    decoder, model = nn.Linear(2, 3), nn.Linear(3, 1)
    decoder.weight.data = torch.tensor([[10.0, 0], [0, 1000], [1, 1]])
    decoder.bias.data = torch.tensor([40.0, 5000, 0])
    model.weight.data = torch.tensor([[1.0, 0.01, 0]])
    x = decoder(torch.randn(40, 2)).detach()
    x[:, 0].round_()
    features = {"x0": {"type": "integer"}, "x1": {}, "x2": {"frozen": True}}
    settings = {"task": "regression", "oracle": "metamorphic:tolerance=3", "features": features}
    summary = run(decoder, "c", model, x.numpy(), mutator="latent", black_box=black_box, **settings)
    assert summary.seeds_broken > 30
    for finding in fuzzcore.open("c").findings():
        assert finding.input[0] % 1 == 0
        assert finding.input[2] == finding.seed[2]
    assert fuzzcore.replay("c", model=model).still_failing == summary.findings


@pytest.mark.parametrize("black_box", [False, True])
def test_a_resumed_search_goes_on_as_if_it_had_not_stopped(black_box):
    settings = {"black_box": black_box, "mutator": "latent:limit=2,fit=0.7", "max_seeds": 10}
    file = export(linear_decoder(), "decoder.onnx")
    run(file, "whole", samples=400, **settings)
    run(file, "parts", samples=200, **settings)
    fuzzcore.resume("parts", samples=200)
    assert findings_of("parts") == findings_of("whole") != []
    assert counts_of("parts") == counts_of("whole")


def test_a_changed_generator_does_not_go_on_with_the_claim(cli):
    write_decoder()
    flags = "--mutator", f"{WIDE},size=48,fit_steps=20", "--generator", "decoder.py:decode"
    assert cli(*RUN, *flags).code == cli("resume", "c", "--samples", 50).code == 0
    Path("other").mkdir()
    shutil.copy("decoder.py", "other/same.py")
    assert cli("resume", "c", "--samples", 50, "--generator", "other/same.py:decode").code == 0
    write("other/dimmer.py", Path("decoder.py").read_text().replace("1 * layer", "0.9 * layer"))
    dimmer = "--generator", "other/dimmer.py:decode"
    result = cli("resume", "c", "--samples", 50, *dimmer)
    assert result.code == 2
    assert "gives other outputs than when the campaign began" in result.err
    assert cli(*RUN, *flags[:2], *dimmer, "-o", "d").code == 0
    for command in (["merge", "c", "d", "-o", "m"], ["compare", "c", "d"]):
        assert "the outputs of --generator" in "".join(cli(*command)[1:])


def test_a_campaign_file_names_it_and_a_moved_or_merged_corpus_finds_it(cli, monkeypatch, tmp_path):
    Path("project").mkdir()
    export(linear_decoder(), "project/decoder.onnx")
    settings = f"model = '{LENET}'\nseeds = '{SEEDS}'\nmax_seeds = 40\nsamples = 300\n"
    write("project/fuzz.toml", f"{settings}mutator = '{WIDE}'\ngenerator = 'decoder.onnx'")
    for rng in (1, 2):
        assert cli("run", "project/fuzz.toml", "-o", f"c{rng}", "--rng", rng).code == 0
    assert fuzzcore.merge(["c1", "c2"], "both").samples == 600
    Path("project").rename("moved")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another_user"))
    assert fuzzcore.resume("both", model=LENET, samples=100).samples == 700


def test_a_new_model_judges_the_decodings_again():
    torch.manual_seed(0)
    x = torch.rand(30, 4)
    x[:, 3] = torch.where(torch.arange(30) < 10, 0.7, 0.3)
    decoder = capped_decoder(0.6)
    seeds, model = (x.numpy(), (x[:, 3] > 0.5).long().numpy()), last_value_classifier()
    run(decoder, model=model, seeds=seeds, mutator="latent:limit=0.1,fit=0.4")
    assert excluded() == []
    model.bias.data[0] = 32.5  # The boundary now lies between ten seeds and their decodings.
    summary = fuzzcore.resume("c", model=model, generator=decoder, new_model=True, samples=200)
    assert (summary.findings, excluded()) == (0, list(range(10)))


@pytest.mark.parametrize("black_box", [False, True])
def test_it_follows_the_margins_of_a_plugins_task(black_box):
    manual = (DOCS / "tasks.md").read_text("utf-8")
    write("tags.py", re.search(r"```python\n(# tags.py\n.*?)```", manual, re.S)[1])
    torch.manual_seed(0)
    x, model = torch.rand(40, 4), nn.Linear(4, 3)
    model.weight.data, model.bias.data = 10 * torch.eye(3, 4), torch.full((3,), -5.0)
    settings = {"plugin": "tags.py", "task": "tags", "black_box": black_box, "samples": 3000}
    run(capped_decoder(1), "c", model, x.numpy(), mutator="latent", **settings)
    broken = {finding.seed_index for finding in fuzzcore.open("c").findings()}
    codes = x[:, :3].logit()
    gaps = (codes / codes.std(0)).abs().amin(1)
    assert {*(gaps < 0.35).nonzero()[:, 0].tolist()} <= broken
    assert gaps[list(broken)].max() < 0.55


def test_the_samples_of_another_transformation_are_no_attempt_on_a_seeds_code():
    mutators = ["latent:limit=0.001,fit=0.9", "brightness:low=-0.01,high=0.01"]
    settings = {"mutator": mutators, "black_box": True, "max_seeds": 10, "fail_above": 0.1}
    summary = run(linear_decoder(), samples=2000, **settings)
    assert summary.mutators["brightness"]["samples"] > 100 * summary.seeds
    assert (summary.doubts["unsearched"], summary.gate["passed"]) == (summary.seeds, False)


def test_the_example_of_the_manual_finds_failures():
    page = (DOCS / "generators.md").read_text("utf-8")
    exec(page.split("```python\n")[1].split("```")[0], {})
    assert_misclassified("corpus")


def test_a_search_whose_state_is_lost_fits_the_codes_again():
    first = run(export(linear_decoder(), "decoder.onnx"))
    key = b"component/mutator/latent"
    overwrite("c", key, encode(key, ComponentState(None, {}).record()))
    summary = fuzzcore.resume("c", samples=600)
    assert (summary.samples, summary.seeds_tried) == (1200, first.seeds_tried)


@pytest.mark.slow
def test_workers_search_with_the_generator():
    summary = run(export(linear_decoder(), "decoder.onnx"), workers=2)
    assert summary.seeds_tried == summary.seeds - len(excluded())
    assert_misclassified("c")
