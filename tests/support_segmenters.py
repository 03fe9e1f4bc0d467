"""Scenes of coloured shapes, and segmenters that know those colours."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from scipy import ndimage

#: The colours of the classes 1, 2 and 3. The ground, class 0, is dark.
COLOURS = np.array([[230, 30, 30], [30, 230, 30], [30, 30, 230]], np.uint8)


def scene(rng, height=48, width=48):
    """Return an 8-bit image with a box or a disc of each class, and its mask."""
    mask, (y, x) = np.zeros((height, width), np.uint8), np.mgrid[:height, :width]
    for number in rng.permutation(3) + 1:
        across, down = abs(x - rng.uniform(0, width)), abs(y - rng.uniform(0, height))
        distances = np.hypot(across, down) if rng.random() < 0.5 else np.maximum(across, down)
        mask[distances < rng.uniform(5, 11)] = number
    return painted(mask), mask


def painted(mask):
    """Return the 8-bit image that has this mask."""
    return np.concatenate([[[40, 40, 40]], COLOURS]).astype(np.uint8)[mask]


def scenes(count=6, seed=0, **size):
    """Return `[count, height, width, 3]` images and their masks."""
    rng = np.random.default_rng(seed)
    return tuple(map(np.stack, zip(*(scene(rng, **size) for _ in range(count)), strict=True)))


def write_scenes(folder, sizes, seed=0):
    """Save a scene of each size, and return the settings that name the images and their masks."""
    rng = np.random.default_rng(seed)
    for number, size in enumerate(sizes):
        image, mask = scene(rng, *size)
        for name, array in (("images", image), ("masks", mask)):
            Path(folder, name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(array).save(Path(folder, name, f"{folder}{number}.png"))
    return {"seeds": f"{folder}/images", "label": f"{folder}/masks"}


class ByColour(torch.nn.Module):
    """A perfect segmenter. With `blind`, it finds no class 1 in that many columns at the left."""

    def __init__(self, blind=0, after=lambda logits: logits):
        super().__init__()
        self.blind, self.after = blind, after

    def forward(self, x):
        objects = 20 * (x - x.mean(1, keepdim=True)) - 5
        if self.blind:
            hidden = torch.zeros_like(objects)
            hidden[:, 0, :, : self.blind] = 30
            objects = objects - hidden
        return self.after(torch.cat([torch.zeros_like(x[:, :1]), objects], 1))


def logits_of(model, inputs):
    with torch.no_grad():
        return model(torch.from_numpy(np.asarray(inputs, np.float32))).numpy()


def assert_clear_change(finding, logits, truth, was_right=True, edge=1, pixels=16):
    """Assert that a finding is real, given `[classes, height, width]` logits and the true mask."""
    number, size = finding.outcome // 2, 2 * edge + 1
    own = np.take_along_axis(logits, truth.clip(0)[None].astype(int), 0)[0]
    is_wrong = (logits.max(0) - own > np.log(0.6 / 0.4)) & (truth >= 0) & was_right
    is_inner = ndimage.minimum_filter(truth, size) == ndimage.maximum_filter(truth, size)
    assert finding.kind == ("grew" if finding.outcome % 2 else "shrank")
    changed = is_wrong & ((logits.argmax(0) if finding.kind == "grew" else truth) == number)
    if (changed & is_inner).sum() < max(pixels, 0.1 * (truth == number).sum()):
        parts, count = ndimage.label(truth == number, np.ones((3, 3)))
        assert finding.kind == "shrank"  # A whole object must then be lost.
        assert ndimage.mean(changed, parts, range(1, count + 1)).max() >= 0.25
