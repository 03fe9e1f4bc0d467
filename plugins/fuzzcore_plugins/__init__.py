"""The built-in components, offered through the same entry point and hooks as any other plugin."""

from collections.abc import Callable
from importlib.resources import files
from importlib.resources.abc import Traversable

import fuzzcore
from fuzzcore_plugins.loaders import huggingface, nnet, onnx, python, saved, timm, torchvision, yolo
from fuzzcore_plugins.mutators import boundary, deepxplore, gradient, patch, sampling, texture
from fuzzcore_plugins.mutators.concolic.mutator import Concolic
from fuzzcore_plugins.mutators.latent.mutator import Latent
from fuzzcore_plugins.mutators.library_attacks import Art, Foolbox
from fuzzcore_plugins.mutators.paste import Paste
from fuzzcore_plugins.mutators.transfer.mutator import METHODS, Transfer
from fuzzcore_plugins.mutators.transformations import (
    affine,
    chain,
    colour,
    damage,
    distortion,
    filters,
    lens,
    light,
    pixelate,
    reflect,
    sensor,
    sunlight,
    weather,
    winter,
)
from fuzzcore_plugins.oracles import adjacency, differential, label, metamorphic, nonfinite
from fuzzcore_plugins.readers import arrays, folder
from fuzzcore_plugins.readers.tables.beside import groups_of_images
from fuzzcore_plugins.readers.tables.reader import CsvFile
from fuzzcore_plugins.schedulers import baselines, promising
from fuzzcore_plugins.tasks import classification, regression
from fuzzcore_plugins.tasks.detection import task as detection
from fuzzcore_plugins.tasks.embedding import task as embedding
from fuzzcore_plugins.tasks.multilabel import task as multilabel
from fuzzcore_plugins.tasks.segmentation import task as segmentation
from fuzzcore_plugins.trackers import covariance, margin, nearest, neurons, pairs


@fuzzcore.hookimpl
def fuzzcore_mutators() -> dict[str, Callable[..., fuzzcore.Mutator]]:
    return {
        "sphere": sampling.Sphere,
        "gradient": gradient.Gradient,
        "boundary": boundary.Boundary,
        "concolic": Concolic,
        "texture": texture.Texture,
        "patch": patch.Patch,
        "splice": patch.Splice,
        "crossover": patch.Crossover,
        "jitter": sampling.Jitter,
        "box": sampling.Box,
        "translate": affine.Translate,
        "scale": affine.Scale,
        "shear": affine.Shear,
        "rotate": affine.Rotate,
        "reflect": reflect.Reflect,
        "brightness": light.Brightness,
        "contrast": light.Contrast,
        "blur": filters.Blur,
        "median": filters.Median,
        "erode": filters.Erode,
        "dilate": filters.Dilate,
        "motion": filters.Motion,
        "jpeg": filters.Jpeg,
        "occlude": damage.Occlude,
        "noise": damage.Noise,
        "pixels": damage.Pixels,
        "fog": weather.Fog,
        "rain": weather.Rain,
        "snow": winter.Snow,
        "frost": winter.Frost,
        "gamma": colour.Gamma,
        "saturation": colour.Saturation,
        "hue": colour.Hue,
        "white_balance": colour.WhiteBalance,
        "shadow": sunlight.Shadow,
        "glare": sunlight.Glare,
        "shot_noise": sensor.ShotNoise,
        "impulse_noise": sensor.ImpulseNoise,
        "defocus": lens.Defocus,
        "glass": distortion.Glass,
        "zoom_blur": lens.ZoomBlur,
        "pixelate": pixelate.Pixelate,
        "elastic": distortion.Elastic,
        "chain": chain.Chain,
        "paste": Paste,
        "deepxplore": deepxplore.DeepXplore,
        "latent": Latent,
        "transfer": Transfer,
        **METHODS,
        "foolbox": Foolbox,
        "art": Art,
    }


@fuzzcore.hookimpl
def fuzzcore_oracles() -> dict[str, Callable[..., fuzzcore.Oracle]]:
    return {
        "label": label.Label,
        "adjacency": adjacency.Adjacency,
        "metamorphic": metamorphic.Metamorphic,
        "differential": differential.Differential,
        "nonfinite": nonfinite.NonFinite,
        "task": label.ByTask,
        "detection": detection.KeepsObjects,
        "segmentation": segmentation.KeepsAreas,
        "embedding": embedding.KeepsIdentity,
        "multilabel": multilabel.KeepsTags,
    }


@fuzzcore.hookimpl
def fuzzcore_tasks() -> dict[str, Callable[..., fuzzcore.Task]]:
    # Tasks are asked from last to first whether they recognise the labels. Classification
    # recognises any labels, so it is listed first, as the fallback.
    return {
        "classification": classification.Classification,
        "regression": regression.Regression,
        "multilabel": multilabel.Multilabel,
        "detection": detection.Detection,
        "segmentation": segmentation.Segmentation,
        "embedding": embedding.Embedding,
    }


@fuzzcore.hookimpl
def fuzzcore_schedulers() -> dict[str, Callable[..., fuzzcore.Scheduler]]:
    return {
        "promising": promising.Promising,
        "uniform": baselines.Uniform,
        "falling": baselines.Falling,
        "recent": baselines.Recent,
        "stack": baselines.Stack,
    }


@fuzzcore.hookimpl
def fuzzcore_trackers() -> dict[str, Callable[..., fuzzcore.Tracker]]:
    return {
        "nc": neurons.NeuronCoverage,
        "kmnc": neurons.Sections,
        "nbc": neurons.Boundaries,
        "snac": neurons.StrongActivations,
        "tknc": neurons.TopNeurons,
        "nlc": covariance.Covariance,
        "ss": pairs.sign_sign,
        "sv": pairs.sign_value,
        "ds": pairs.distance_sign,
        "dv": pairs.distance_value,
        "nearest": nearest.Nearest,
        "margin": margin.Margin,
    }


@fuzzcore.hookimpl
def fuzzcore_presets() -> dict[str, Traversable]:
    names = ["guided", "mul2", "deeptest", "deephunter", "deepxplore", "deepconcolic"]
    names += ["tensorfuzz", "taefuzz", "conditions"]
    return {name: files(__name__) / "presets" / f"{name}.toml" for name in names}


@fuzzcore.hookimpl
def fuzzcore_loaders() -> dict[str, fuzzcore.Loader]:
    # Loaders are asked from last to first whether they accept a source. So a specific form, such as
    # hf:NAME, is listed after the general form that also fits it, such as PACKAGE.MODULE:NAME.
    return {
        "other": saved.OtherFile(),
        "module": python.PythonModule(),
        "python": python.PythonFile(),
        "onnx": onnx.OnnxFile(),
        "nnet": nnet.NNetFile(),
        "torch": saved.TorchFile(),
        "hf": huggingface.HuggingFace(),
        "timm": timm.Timm(),
    }


@fuzzcore.hookimpl
def fuzzcore_heads() -> dict[str, fuzzcore.Head]:
    return {
        "yolov5": yolo.YoloV5(),
        "yolov8": yolo.YoloV8(),
        "yolox": yolo.YoloX(),
        "torchvision": torchvision.Torchvision(),
    }


@fuzzcore.hookimpl
def fuzzcore_readers() -> dict[str, fuzzcore.Reader]:
    return {
        "npz": arrays.NpzFile(),
        "npy": arrays.NpyFile(),
        "idx": arrays.IdxFile(),
        "csv": CsvFile(),
        "folder": folder.Folder(CsvFile(), groups_of_images),
    }
