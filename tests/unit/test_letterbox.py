"""Letterboxes, where they place labels, and telling their padding from the image."""

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

import fuzzcore
from fuzzcore.inputs.image_stack import load_images
from fuzzcore.inputs.seeds import expand
from fuzzcore.inputs.space import UnitSpace

SIZES = [(30, 47), (101, 64), (20, 20), (64, 64), (5, 400)]


def loaded(images, fit):
    return load_images(images, list(range(len(images))), fit, (), lambda *_: None, (1, 1))


def photos():
    rng = np.random.default_rng(0)
    return [rng.integers(0, 256, (*size, 3), np.uint8) for size in SIZES]


@pytest.mark.parametrize("is_centred", [False, True])
def test_a_letterbox_is_that_of_opencv(is_centred):
    stack = loaded(photos(), fuzzcore.Letterbox((48, 64), is_centred=is_centred))
    for photo, image, placement in zip(photos(), stack.images, stack.placements, strict=True):
        scale = min(48 / photo.shape[0], 64 / photo.shape[1])
        sizes = (max(1, (round if is_centred else int)(n * scale)) for n in photo.shape[:2])
        height, width = sizes
        top, left = ((48 - height) // 2, (64 - width) // 2) if is_centred else (0, 0)
        borders = top, 48 - height - top, left, 64 - width - left
        resized = cv2.resize(photo, (width, height))
        theirs = cv2.copyMakeBorder(resized, *borders, cv2.BORDER_CONSTANT, value=(114,) * 3)
        np.testing.assert_array_equal(image.transpose(1, 2, 0), theirs)
        assert placement.visible == (left, top, left + width, top + height)


@pytest.mark.parametrize("kind", ["levels", "floats", "grey edges", "grey float edges", "all grey"])
@pytest.mark.parametrize("size", [None, (48, 64)])
def test_the_content_is_found_from_the_pixels(kind, size):
    images = photos()
    for image in images if "grey" in kind else ():
        image[:9] = image[:, -9:] = 114
        image[:] = 114 if kind == "all grey" else image
    if "float" in kind:
        images = [image.astype(np.float32) / 255 for image in images]
    stack = loaded(images, fuzzcore.Letterbox(size))
    seeds = expand(torch.from_numpy(stack.images))
    space = UnitSpace(seeds.shape[1:], None, is_padded=True)
    visible = [list(placement.visible) for placement in stack.placements]
    assert space.content(seeds).tolist() == space.content(seeds.double()).tolist() == visible
    changed = (space.hold(seeds + 1, seeds) != seeds).sum((2, 3))[:, 0]
    assert changed.tolist() == [(x2 - x1) * (y2 - y1) for x1, y1, x2, y2 in visible]


@pytest.mark.parametrize(
    "fit",
    [
        fuzzcore.Letterbox((90, 120)),
        fuzzcore.Letterbox((90, 120), is_centred=False),
        fuzzcore.Fit(size=(90, 50)),
        fuzzcore.Fit(resize=80, crop=(60, 70)),
    ],
)
def test_boxes_and_masks_follow_their_image(fit):
    mask = np.zeros((61, 47), np.uint8)
    mask[20:41, 12:30] = 1
    stack = loaded([255 * mask[..., None].repeat(3, 2)], fit)
    placement, is_bright = stack.placements[0], stack.images[0, 0] > 127
    box = placement.boxes(np.array([[12, 20, 30, 41]]))[0]
    assert box == pytest.approx(Image.fromarray(is_bright).getbbox(), abs=0.6)
    resized = Image.fromarray(mask).resize(placement.resized[::-1], Image.Resampling.NEAREST)
    theirs = Image.new("L", placement.shape[::-1], 9)
    theirs.paste(resized, (placement.left, placement.top))
    np.testing.assert_array_equal(placement.mask(mask, 9), theirs)
