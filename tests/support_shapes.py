"""Scenes of coloured shapes, and a detector that is always right about them."""

import cv2
import numpy as np
import torch
from scipy import ndimage

import fuzzcore
from support import offering

SIDE, GROUND = 96, 40
#: Heights and widths with no padding, and with an odd and an even amount of it on each axis.
SIZES = [(96, 61), (58, 96), (96, 96), (96, 70), (71, 96)] * 2


def detections(image):
    """Return `[count, 5]`: the box and the channel of each patch where one channel stands out."""
    found = []
    for channel in range(3):
        is_coloured = image[channel] - np.delete(image, channel, 0).max(0) > 0.3
        for rows, columns in ndimage.find_objects(ndimage.label(is_coloured, np.ones((3, 3)))[0]):
            found.append([columns.start, rows.start, columns.stop, rows.stop, channel])
    return np.array(found, int).reshape(-1, 5)


class Detector(torch.nn.Module):
    """Gives the right detections, except those whose middle lies between two columns."""

    def __init__(self, blind=(0, 0)):
        super().__init__()
        self.blind = blind

    def forward(self, images):
        lists = [each[~self.misses(each)] for each in map(detections, images.detach().numpy())]
        return [
            {"boxes": each[:, :4], "labels": each[:, 4], "scores": np.full(len(each), 0.99)}
            for each in lists
        ]

    def misses(self, found):
        middles = (found[:, 0] + found[:, 2]) / 2
        return (self.blind[0] < middles) & (middles < self.blind[1])


def detecting(is_centred=False, **options):
    """Return the settings of a campaign on a `Detector`."""
    return letterboxed(Detector(**options), is_centred, black_box=True, task="detection")


def scenes(sizes=SIZES, rng=0):
    """Return images of these heights and widths, and their labels.

    Each has a red rectangle, a green disc and a thin blue diagonal bar, in three of its quarters.
    In every other image, the rectangle lies at the border.
    """
    random, images, labels = np.random.default_rng(rng), [], []
    for number, (height, width) in enumerate(sizes):
        image = np.full((height, width, 3), GROUND, np.uint8)
        quarter = np.array([width, height]) // 2
        places = random.permutation([[0, 0], [0, 1], [1, 0], [1, 1]])
        for channel, place in enumerate(places[:3]):
            size = random.integers(10, quarter - 8)
            start = place * quarter + random.integers(4, quarter - size - 3)
            if channel == 0 and number % 2:
                axis = number // 2 % 2
                start[axis] = place[axis] * ((width, height)[axis] - size[axis])
            (x1, y1), (x2, y2) = start.tolist(), (start + size - 1).tolist()
            colour = [255 * (channel == each) for each in range(3)]
            if channel == 0:
                cv2.rectangle(image, (x1, y1), (x2, y2), colour, -1)
            elif channel == 1:
                cv2.circle(image, ((x1 + x2) // 2, (y1 + y2) // 2), int(min(size)) // 2, colour, -1)
            else:
                cv2.line(image, (x1, y1), (x2, y2), colour, 2)
        found = detections(image.transpose(2, 0, 1) / 255)
        images.append(image)
        labels.append({"boxes": found[:, :4], "labels": found[:, 4]})
    return images, labels


def letterboxed(module, is_centred=False, side=SIDE, **traits):
    """Return the settings for a model whose loader asks for letterboxed images."""

    class Loader(fuzzcore.Loader):
        def accepts(self, source):
            return source == "letterboxed:"

        def load(self, source):
            fit = fuzzcore.Letterbox((side, side), is_centred=is_centred)
            return fuzzcore.Model(module, (3, side, side), repeatable=True, fit=fit, **traits)

    return {"model": "letterboxed:", "plugin": offering(loaders={"letterboxed": Loader()})}
