"""Loading and fuzzing a model through the library must leave the caller's process as it was."""

import logging
import os
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import fuzzcore
from fuzzcore_plugins.loaders.onnx.runtime import Runtime
from support import LENET, digits, write

TELEMETRY = "ORT_DISABLE_TELEMETRY"
IMAGES = digits()[0][:8]
EXAMPLE = torch.zeros(2, 1, 28, 28)


def host_state():
    loggers = [logging.getLogger(name) for name in (None, "fuzzcore", "torch")]
    return {
        "environment": dict(os.environ),
        "warning filters": list(warnings.filters),
        "loggers": [(log.level, log.propagate, list(log.handlers)) for log in loggers],
        "threads": torch.get_num_threads(),
        "gradients": torch.is_grad_enabled(),
        "default type": torch.get_default_dtype(),
        "determinism": torch.are_deterministic_algorithms_enabled(),
        "precision": torch.get_float32_matmul_precision(),
        "safe globals": set(torch.serialization.get_safe_globals()),
        "random state": torch.get_rng_state().tolist(),
    }


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(1, 2, 5, 4), nn.ReLU(), nn.Flatten(), nn.Linear(72, 10)).eval()


def onnx_file():
    return {"model": LENET}


def nnet_file():
    write("m.nnet", "1,2,2,2,\n2,2,\n0,\n0,0,\n1,1,\n0,0,0,\n1,1,1,\n1,0,\n0,1,\n0,\n0,\n")
    seeds = np.random.default_rng(0).random((8, 2), np.float32)
    return {"model": "m.nnet", "seeds": seeds, "task": "classification"}


def exported_program():
    torch.export.save(torch.export.export(network(), (EXAMPLE,)), "m.pt2")
    return {"model": "m.pt2"}


def torchscript_file():
    with warnings.catch_warnings(action="ignore"):
        torch.jit.trace(network(), EXAMPLE).save("m.pt")
    return {"model": "m.pt"}


def module_with_a_checkpoint():
    torch.save({"state_dict": network().state_dict(), "loss": np.float64(1)}, "w.pt")
    return {"model": network(), "weights": "w.pt"}


def black_box():
    return {"model": lambda batch: batch[:, 0, 14, 10:20] * 5, "task": "classification"}


@pytest.fixture(autouse=True)
def _no_telemetry_variable(monkeypatch):
    """Remove the variable, but only after onnxruntime has started with its telemetry off."""
    Runtime(LENET, b"", None)
    monkeypatch.delenv(TELEMETRY)


@pytest.mark.parametrize(
    "form",
    [onnx_file, nnet_file, exported_program, torchscript_file, module_with_a_checkpoint, black_box],
)
def test_a_campaign_leaves_the_callers_process_as_it_was(form):
    settings = {"seeds": IMAGES, "corpus": "c", "samples": 20, "threads": 2, "force": True} | form()
    before = host_state()
    assert fuzzcore.run(**settings).samples == 20
    assert host_state() == before


@pytest.mark.parametrize(("chosen", "seen"), [(None, "1"), ("true", "true")])
def test_the_telemetry_variable_is_set_only_while_onnxruntime_starts(monkeypatch, chosen, seen):
    import onnxruntime

    values, start = [], onnxruntime.InferenceSession

    def recording_start(*arguments):
        values.append(os.environ.get(TELEMETRY))
        return start(*arguments)

    monkeypatch.setattr(onnxruntime, "InferenceSession", recording_start)
    if chosen:
        monkeypatch.setenv(TELEMETRY, chosen)
    Runtime(LENET, b"", None)
    assert values == [seen]
    assert os.environ.get(TELEMETRY) == chosen
