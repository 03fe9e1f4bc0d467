"""fuzzcore's own layers must keep the digests that stored corpora have for them.

`definition_digest` hashes the `repr` of each layer and the source of its `forward`, comments
included. If a test here fails, undo the edit of that layer. With a new digest, every stored corpus
of such a model would drop its proofs and its attempts.
"""

import pkgutil
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import fuzzcore
from fuzzcore.target.digests import definition_digest
from fuzzcore.target.heads import WithHead
from fuzzcore_corpora import DIGITS
from fuzzcore_plugins import loaders
from fuzzcore_plugins.loaders.batches import FreeReshape
from fuzzcore_plugins.loaders.huggingface import BlueFirst
from fuzzcore_plugins.loaders.huggingface_modules import Boxes, Pooled, WithoutPadding
from fuzzcore_plugins.loaders.nnet import Clipping, NNetFile, Scaling
from fuzzcore_plugins.loaders.onnx import OnnxFile
from fuzzcore_plugins.loaders.onnx.graph import Operation
from fuzzcore_plugins.loaders.onnx.layers import Adapted, ChannelNorm, HalvingMaxPool2d, SamePadding
from fuzzcore_plugins.loaders.onnx.runtime import Runtime
from fuzzcore_plugins.loaders.saved import Exported
from support import write

PROOF = Path(__file__).parents[1] / "formats" / "1" / "proof"
NNET = "1,2,1,2,\n2,1,\n0,\n0,0,\n1,1,\n0,0,0,\n1,1,1,\n0.5,2,\n0,\n"
#: How to build each layer, and the start of its digest.
LAYERS = {
    # As release 0.1.0 computes them.
    "BlackBox": (lambda: fuzzcore.model_of(np.tanh).module, "0aaa618d322acb25"),
    "BlueFirst": (lambda: BlueFirst(nn.Identity()), "a55600a18cd29ff4"),
    "ChannelNorm": (lambda: ChannelNorm(2), "2217098257613aca"),
    "Exported": (lambda: Exported(nn.Identity()), "a76d6bea57924086"),
    "FreeReshape": (lambda: FreeReshape([1], 1), "2490662a583c0b27"),
    "Operation": (lambda: Operation("Abs", torch.abs), "ec60a2ba9c8952fb"),
    "SamePadding": (lambda: SamePadding([3], [1], True, 0), "af2d6804fc750ace"),
    "Scaling": (lambda: Scaling(torch.ones(1), torch.ones(1)), "cccc96e49cfec4a2"),
    # As format 2 stores them. Release 0.1.0 has no clipping, and another `forward` for the pool.
    "Adapted": (lambda: Adapted(nn.Identity(), torch.abs), "b49eb4e25b816b15"),
    "Clipping": (lambda: Clipping(torch.ones(2, 1)), "5fa169e52a520c76"),
    "HalvingMaxPool2d": (lambda: HalvingMaxPool2d(2, 2), "676835d1812bb1c5"),
    "Boxes": (lambda: Boxes(nn.Identity()), "17df6100d6f493c6"),
    "Pooled": (lambda: Pooled(nn.Identity(), False), "3fe6f5def31ea38f"),
    "WithHead": (lambda: WithHead(nn.Identity(), fuzzcore.Head(), "", False), "9539567525eee9d0"),
    "WithoutPadding": (lambda: WithoutPadding(nn.Identity(), [0], [1]), "d2619375478b5ebc"),
    # Release 0.1.0 has another `forward`. Its corpora know an ONNX file by the fingerprint.
    "Runtime": (lambda: Runtime(PROOF / "model.onnx", b"", None), "016f4e7beaa4def2"),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_built_in_layer_keeps_its_digest(name):
    build, digest = LAYERS[name]
    assert definition_digest(fuzzcore.Model(build())).startswith(digest)


def test_every_layer_that_a_loader_defines_has_a_pinned_digest():
    defined = {"BlackBox", "WithHead"}
    for found in pkgutil.walk_packages(loaders.__path__, f"{loaders.__name__}."):
        for name, value in vars(import_module(found.name)).items():
            is_layer = isinstance(value, type) and issubclass(value, nn.Module)
            if is_layer and value.__module__ == found.name:
                defined.add(name)
    assert defined == set(LAYERS)


def test_a_converted_onnx_file_has_the_digest_that_the_release_stored():
    stored = fuzzcore.open(PROOF / "campaign.pack").header.definition_digest
    assert definition_digest(OnnxFile().load(str(PROOF / "model.onnx"))) == stored


@pytest.mark.parametrize(
    ("name", "digest"), [("dense", "23ef5f23002d4d05"), ("strided", "075134c72079dfa9")]
)
def test_a_demo_network_has_the_digest_that_the_release_computes(name, digest):
    assert definition_digest(OnnxFile().load(str(DIGITS / f"{name}.onnx"))).startswith(digest)


@pytest.mark.parametrize(
    ("source", "digest"),
    [("m.nnet", "18fc959e8ea64d41"), ("m.nnet:normalised", "e7e20b255ff4145f")],
)
def test_an_nnet_file_keeps_its_digest_until_its_bounds_are_edited(source, digest):
    write("m.nnet", NNET)
    assert definition_digest(NNetFile().load(source)).startswith(digest)
    write("m.nnet", NNET.replace("\n1,1,\n", "\n1,2,\n"))
    assert not definition_digest(NNetFile().load(source)).startswith(digest)
