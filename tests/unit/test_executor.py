"""A user's torch module: how it is loaded, what it is given, and that it is left unchanged."""

import copy

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import fuzzcore
from fuzzcore.target.model import Model
from fuzzcore.target.torch_state import exact_arithmetic
from fuzzcore_plugins import fuzzcore_trackers
from fuzzcore_plugins.loaders.onnx import OnnxFile
from support import DENSE, LENET, SEEDS, digits, executor_for, findings_of, needs_gpu, write

NET = """
    from torch import nn

    def net():
        return nn.Sequential(nn.Flatten(), nn.Linear(784, 10))
"""


class Wrapped(nn.Module):
    """The demo's network, called through `around(network, x)`."""

    def __init__(self, around):
        super().__init__()
        self.network, self.around = OnnxFile().load(str(LENET)).module, around

    def forward(self, x):
        return self.around(self.network, x)


def run(model, corpus="c", **settings):
    settings = {"preset": "mul2", "radius": 9, "rng": 1, "samples": 2000} | settings
    return fuzzcore.run(model, digits(), corpus=corpus, **settings)


@pytest.fixture
def weights():
    """Return the state dict of a classifier that picks the class with the nearest mean."""
    x, y = (torch.from_numpy(array) for array in digits())
    means = torch.stack([x[y == label].flatten(1).float().mean(0) / 255 for label in range(10)])
    return {"1.weight": means, "1.bias": -means.square().sum(1) / 2}


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_runs_in_eval_mode_and_is_left_as_it_was(fails):
    layers = nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.Conv2d(3, 2, 3), nn.Dropout(), nn.Flatten()
    model, modes = nn.Sequential(*layers, nn.Linear(1152, 3)), []
    model[3].eval()
    model(torch.rand(2, 1, 28, 28)).sum().backward()
    state, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()

    def facts():
        tensors = [(id(p), p.data_ptr(), p.stride(), id(p.grad)) for p in model.parameters()]
        return tensors, [layer.training for layer in model.modules()], torch.get_num_threads()

    def watch(module, inputs):
        modes.append(any(layer.training for layer in module.modules()))
        if fails and len(modes) > 8:  # past the start-up
            raise MemoryError

    model.register_forward_pre_hook(watch)
    before, settings = facts(), {"corpus": "c", "samples": 3000, "threads": 1}
    if fails:
        with pytest.raises(fuzzcore.RunError, match="the model raised"):
            fuzzcore.run(model, digits()[0][:50], **settings)
    else:
        fuzzcore.run(model, digits()[0][:50], **settings)
    assert set(modes) == {False}
    assert facts() == before
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random)


def test_seeds_that_are_already_wrong_are_skipped_and_counted():
    x, y = digits()
    right = run(LENET, "plain", samples=1).seeds
    wrong = np.flatnonzero(y == 3)
    summary = fuzzcore.run(LENET, (x, np.where(y == 3, 4, y)), corpus="c", radius=11, samples=2000)
    assert right - len(wrong) <= summary.seeds < right - len(wrong) + 10
    assert summary.seeds + summary.seeds_skipped == len(x)
    assert summary.seeds_tried == summary.seeds
    assert not {f.seed_index for f in fuzzcore.open("c").findings()} & set(wrong)


@pytest.mark.parametrize("limit", [{"samples": 1777}, {"samples": None, "queries": 2777}])
def test_every_query_is_counted_and_no_limit_is_overshot(limit):
    batches = []
    model = Wrapped(lambda network, x: batches.append(len(x)) or network(x))
    summary = run(model, batch_size=50, **limit)
    name, count = list(limit.items())[-1]
    assert (summary.stopped, getattr(summary, name)) == (name, count)
    assert summary.queries == sum(batches)
    assert max(batches) == 50


def test_a_model_that_works_in_place_changes_no_finding():
    run(Wrapped(lambda network, x: (network(x), x.zero_())[0]))
    run(LENET, "plain")
    assert findings_of("c") == findings_of("plain") != []


def test_a_model_that_calls_view_runs():
    class Viewing(nn.Conv2d):
        def forward(self, x):
            return super().forward(x).view(len(x), -1)

    x = np.random.default_rng(0).integers(0, 256, (8, 6, 6, 3), np.uint8)
    assert fuzzcore.run(Viewing(3, 4, 3), x, corpus="c", samples=100).samples == 100


def test_normalisation_happens_inside_the_target():
    run(Wrapped(lambda network, x: network(x * 0.25 + 0.5)), mean=0.5, std=0.25)
    run(LENET, "plain")
    assert findings_of("c") == findings_of("plain") != []


def test_failures_that_do_not_repeat_are_not_stored(caplog):
    """This model is wrong only on the last row of a large batch, whatever that row is."""

    def around(network, x):
        scores = network(x)
        if len(x) == 64:
            scores[-1] = scores[-1].roll(1)
        return scores

    summary = run(Wrapped(around), radius=0.2, max_seeds=20, batch_size=64)
    assert summary.failures > 0
    assert summary.findings == summary.seeds_broken == 0
    assert caplog.text.count("did not repeat") == 1


def test_failures_by_a_tiny_margin_are_counted_but_not_stored():
    def around(network, x):  # away from the seeds, class 0 leads by 1e-5
        scores = network(x)
        tied = torch.cat([scores.amax(1, keepdim=True) + 1e-5, scores[:, 1:]], 1)
        return torch.where(x[:, 0, :1, 0] > 0, tied, scores)

    summary = run(Wrapped(around), radius=0.2, max_seeds=20)
    assert summary.failures > 0
    assert summary.findings == 0


def test_a_finding_with_nan_scores_has_no_predicted_class():
    def around(network, x):
        return torch.where(x[:, 0, :1, 0] > 0, torch.nan, network(x))

    assert run(Wrapped(around), radius=1, max_seeds=20).findings
    assert {finding.predicted for finding in fuzzcore.open("c").findings()} <= {None, -1}


def test_the_squeezed_output_for_a_batch_of_one_is_read_as_one_row():
    assert run(Wrapped(lambda network, x: network(x).squeeze()), batch_size=1, samples=9).samples


def test_sampling_makes_every_tensor_on_the_models_device():
    """Where the default device is `meta`, a tensor that is not placed on purpose holds no data."""
    model = OnnxFile().load(str(LENET)).module
    for norm, radius in (("l2", 11), ("l1", 150), ("linf", 0.6), ("l0", 150)):
        mutators = ["sphere", "sphere:solid=true,bounds=reject,as=other"]
        settings = {"norm": norm, "radius": radius, "mutator": mutators, "mean": 0, "std": 1}
        with torch.device("meta"):
            run(model, norm, oracle="adjacency:reject=same", max_seeds=30, **settings)
            assert fuzzcore.resume(norm, model=model, samples=100).findings > 0


@pytest.mark.parametrize("norm", ["l2", "l1", "linf", "l0"])
def test_the_guided_search_and_trackers_make_every_tensor_on_the_models_device(norm):
    model, coverage = (
        OnnxFile().load(str(LENET)).module,
        [*fuzzcore_trackers(), "ss:strongest=2,as=s"],
    )
    settings = {"preset": "guided", "coverage": coverage, "max_seeds": 10, "queue_size": 50}
    with torch.device("meta"):
        run(model, norm=norm, radius=0.3 if norm == "linf" else 9, samples=400, **settings)
        assert fuzzcore.resume("c", model=model, samples=100).findings > 0


@pytest.mark.parametrize("preset", ["deeptest", "deephunter", "deepxplore", "tensorfuzz"])
def test_transformations_and_second_models_make_every_tensor_on_the_models_device(preset):
    model, other = (OnnxFile().load(str(file)).module for file in (LENET, DENSE))
    settings = {"preset": preset, "against": other, "max_seeds": 20, "radius": None}
    if preset == "deephunter":
        settings["mutator"] = ["chain", "reflect"]
    with torch.device("meta"):
        run(model, samples=60, **settings)
        assert fuzzcore.resume("c", model=model, against=other, samples=20).samples == 80


@needs_gpu
@pytest.mark.parametrize("preset", ["mul2", "guided", "deephunter", "deeptest"])
def test_a_campaign_on_a_gpu_repeats_and_resumes_on_the_cpu(preset):
    for corpus in ("a", "b"):
        run(LENET, corpus, preset=preset, device="cuda", samples=20_000)
    assert findings_of("a") == findings_of("b") != []
    assert fuzzcore.resume("a", device="cpu", samples=100).samples == 20_100
    assert fuzzcore.replay("b", device="cpu").not_reproduced == 0


@needs_gpu
def test_a_model_that_leaves_a_tensor_off_the_gpu_is_refused_with_advice():
    with pytest.raises(fuzzcore.InputError, match="its input's device"):
        run(Wrapped(lambda network, x: network(x) + torch.zeros(10)), device="cuda")


@needs_gpu
@pytest.mark.parametrize("preset", ["mul2", "guided", "deephunter"])
def test_a_model_on_a_gpu_gets_exactly_the_pixels_that_are_stored(preset):
    seen = set()

    def around(network, x):
        seen.update(row.tobytes() for row in x.detach().cpu().numpy())
        return network(x)

    samples = 200 if preset == "guided" else 2000
    assert run(Wrapped(around), preset=preset, device="cuda", samples=samples).findings
    for finding in fuzzcore.open("c").findings():
        assert finding.seed.tobytes() in seen
        assert finding.input.tobytes() in seen


@needs_gpu
def test_a_module_on_a_gpu_may_answer_on_the_cpu():
    model = Wrapped(lambda network, x: network(x).cpu())
    summary = run(model, preset="guided", device="cuda", max_seeds=10, samples=100)
    assert summary.mutators["gradient"]["findings"] > 0


@needs_gpu
def test_a_recurrent_model_has_gradients_on_a_gpu():
    model = Wrapped(lambda network, x: network(x) + model.memory(x[:, 0])[0][:, -1])
    model.memory = nn.LSTM(28, 10, batch_first=True)
    summary = run(model, preset="guided", device="cuda", max_seeds=10, samples=100)
    assert summary.mutators["gradient"]["findings"] > 0
    assert torch.backends.cudnn.enabled
    assert fuzzcore.replay("c", model=model, device="cpu").not_reproduced == 0


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("w.pt", torch.save),
        ("w.safetensors", safetensors.torch.save_file),
        ("w.ckpt", lambda state, path: torch.save({"state_dict": state, "epoch": 3}, path)),
        ("w.pth", lambda state, path: torch.save({f"module.{k}": state[k] for k in state}, path)),
    ],
)
def test_a_python_file_loads_its_weights_from_each_kind_of_checkpoint(cli, weights, name, save):
    write("net.py", NET)
    save(weights, name)
    x, y = digits()
    scores = x.reshape(len(x), -1) / 255 @ weights["1.weight"].numpy().T + weights["1.bias"].numpy()
    flags = "--weights", name, "--samples", 100, "--json"
    totals = cli("run", "net.py:net", SEEDS, "-o", "c", *flags).json
    assert totals["seeds"] == (scores.argmax(1) == y).sum() > 700
    assert cli("resume", "c", "--samples", 100, "--json").json["samples"] == 200


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        (lambda state: {"1.weight": state["1.weight"]}, "it lacks 1.bias"),
        (lambda state: state | {"2.bias": torch.zeros(1)}, "the model has no 2.bias"),
        (lambda state: state | {"1.bias": torch.zeros(3)}, "size mismatch"),
        (lambda state: nn.Flatten(), "a pickled object"),
    ],
)
def test_weights_are_loaded_strictly(cli, weights, change, phrase):
    write("net.py", NET)
    torch.save(change(weights), "w.pt")
    result = cli("run", "net.py:net", SEEDS, "-o", "c", "--weights", "w.pt")
    assert result.code == 2
    assert phrase in result.err


def test_a_gpu_would_run_in_full_precision():
    cudnn = torch.backends.cudnn
    with exact_arithmetic(torch.device("cuda")):
        assert (cudnn.allow_tf32, cudnn.deterministic, cudnn.enabled) == (False, True, True)
    assert (cudnn.allow_tf32, cudnn.deterministic) == (True, False)


def test_a_lead_that_is_only_rounding_in_huge_scores_is_not_stored():
    summary = run(Wrapped(lambda network, x: network(x) + 1e7))
    assert summary.failures > 0
    assert summary.findings == 0


def test_findings_are_run_again_only_if_the_model_may_not_repeat():
    converted, wrapped = run(LENET, "plain"), run(Wrapped(lambda network, x: network(x)))
    start_up = converted.queries - converted.samples
    assert start_up <= converted.seeds + converted.seeds_skipped + 34 < start_up + 3
    assert wrapped.queries - wrapped.samples >= start_up + wrapped.findings > start_up


def test_a_large_model_gets_small_batches():
    light, heavy = (Model(nn.Linear(784, size, device="meta")) for size in (10, 50_000))
    rows = [executor_for(model, (784,)).step_rows for model in (light, heavy)]
    assert rows[0] > 1000 > 32 > rows[1]
