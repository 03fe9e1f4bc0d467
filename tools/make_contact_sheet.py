"""Draw every transformation at its strongest default amounts.

Without arguments it draws the manual's picture, from a demo digit and a scene made here.
"""

import argparse
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import NDArray

import fuzzcore
from fuzzcore.inputs.ball import Ball
from fuzzcore.inputs.prepare import PrepareOptions, prepare
from fuzzcore.inputs.seeds import Seeds
from fuzzcore_corpora import DIGITS
from fuzzcore_plugins import fuzzcore_mutators
from fuzzcore_plugins.tasks.classification import Classification

Image = NDArray[Any]

CELL, CAPTION, PER_LINE = 112, 16, 9


def road(side: int = 112) -> Image:
    """Return a drawing of a road under a sky, with a sign beside it."""
    sky = np.linspace((70, 120, 200), (190, 210, 235), 448)[:, None]
    scene = np.ascontiguousarray(sky.repeat(448, 1), np.uint8)
    for colour, corners in (
        ((70, 90, 110), [(0, 215), (90, 140), (170, 195), (300, 120), (448, 215)]),
        ((60, 120, 50), [(0, 215), (448, 215), (448, 448), (0, 448)]),
        ((70, 70, 75), [(215, 215), (235, 215), (400, 448), (30, 448)]),
        ((240, 240, 240), [(223, 260), (226, 260), (226, 300), (220, 300)]),
        ((240, 240, 240), [(218, 345), (227, 345), (228, 430), (212, 430)]),
        ((120, 120, 120), [(361, 200), (369, 200), (369, 340), (361, 340)]),
    ):
        cv2.fillPoly(scene, [np.array(corners)], colour)
    cv2.circle(scene, (365, 190), 52, (200, 30, 30), -1)
    cv2.circle(scene, (365, 190), 40, (255, 255, 255), -1)
    cv2.putText(scene, "50", (335, 206), cv2.FONT_HERSHEY_SIMPLEX, 1.6, (0, 0, 0), 4)
    return cv2.resize(scene, (side, side), interpolation=cv2.INTER_AREA)


def extremes(image: Image) -> dict[str, list[tuple[str, Image]]]:
    """Return, for each transformation, a caption and the image at each of its strongest amounts."""
    prepared = prepare(fuzzcore.SeedData(image[None]), PrepareOptions(), None)
    seeds = Seeds(torch.from_numpy(prepared.compact), torch.zeros(1, dtype=torch.int64))
    task = Classification(fuzzcore.TaskOptions())
    task.name = "classification"
    setup = fuzzcore.Setup(Ball(prepared.space, "l2", 1), seeds, 2, torch.device("cpu"), task)
    cells = {"seed": [("seed", seeds.inputs(slice(1))[0])]}
    for name, factory in fuzzcore_mutators().items():
        if isinstance(factory, type) and issubclass(factory, fuzzcore.Transformation):
            try:
                mutator = factory(setup)  # type: ignore[call-arg]
            except fuzzcore.NotApplicable:  # A grey image has no colours to change.
                continue
            drawn = mutator.draw(5000, torch.Generator().manual_seed(1))
            ends = drawn[[int(drawn[:, 0].argmin()), int(drawn[:, 0].argmax())]]
            ends = ends[
                torch.tensor([mutator.low < mutator.neutral, mutator.high > mutator.neutral])
            ]
            changed = mutator.apply(seeds.inputs(torch.tensor([0] * len(ends))), ends)
            captions = [f"{name} {mutator.words(amount)}" for amount in ends[:, 0].tolist()]
            cells[name] = list(zip(captions, changed, strict=True))
    return {
        name: [(words, setup.space.compact(x).permute(1, 2, 0).numpy()) for words, x in pair]
        for name, pair in cells.items()
    }


def cell(caption: str, image: Image) -> Image:
    """Return the image at a fixed size, with its caption above it."""
    canvas = np.full((CELL + CAPTION + 2, CELL + 2, 3), 255, np.uint8)
    method = cv2.INTER_NEAREST if len(image) < CELL else cv2.INTER_AREA
    canvas[CAPTION:-2, :CELL] = cv2.resize(image, (CELL, CELL), interpolation=method).reshape(
        CELL, CELL, -1
    )
    text = caption.replace("°", " deg")
    cv2.putText(canvas, text, (1, 12), cv2.FONT_HERSHEY_SIMPLEX, 0.38, (0, 0, 0), 1, cv2.LINE_AA)
    return canvas


def sheet(images: list[Image]) -> Image:
    """Return the whole picture: a block for each image, with a cell for each amount."""
    blocks, blank = [], np.full_like(cell("", images[0]), 255)
    for image in images:
        cells = [cell(*end) for ends in extremes(image).values() for end in ends]
        cells += [blank] * (-len(cells) % PER_LINE)
        lines = np.split(np.hstack(cells), len(cells) // PER_LINE, axis=1)
        blocks.append(np.vstack(lines))
    return np.vstack(blocks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=Path, help=".npz files of 8-bit images")
    parser.add_argument("--row", type=int, default=0)
    parser.add_argument("-o", "--output", default="docs/transformations.png")
    options = parser.parse_args()
    files = options.seeds or [Path(str(DIGITS), "seeds.npz")]
    images = [np.load(file)["x"][options.row] for file in files]
    if not options.seeds:
        images.insert(0, road())
    if not cv2.imwrite(options.output, sheet(images)[..., ::-1], [cv2.IMWRITE_PNG_COMPRESSION, 9]):
        parser.error(f"cannot write {options.output}")


if __name__ == "__main__":
    main()
