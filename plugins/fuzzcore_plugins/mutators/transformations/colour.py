"""Transformations of colours and tones, as a camera's settings cause them."""

import torch
from torch import Tensor

import fuzzcore
from fuzzcore_plugins.mutators.transformations.amounts import Amount
from fuzzcore_plugins.mutators.transformations.corruption import Corruption
from fuzzcore_plugins.mutators.transformations.patterns import per_image
from fuzzcore_plugins.mutators.transformations.warp import opencv

#: The weights of red, green and blue in a pixel's grey value, by ITU-R BT.601.
_LUMA = (0.299, 0.587, 0.114)
#: Gamma keeps its logarithms above this number, since those of 0 and their powers are slow.
_LEAST_LOGARITHM = -60.0


class Gamma(Corruption):
    """Raise every value to a power, which changes the middle tones and keeps black and white.

    low, high: the power. Below 1 it lightens the image, and above 1 it darkens the image.
    """

    possible = (0.1, 10)
    neutral = 1

    def __init__(self, setup: fuzzcore.Setup, *, low: Amount = 0.4, high: Amount = 2.2) -> None:
        super().__init__(setup, low, high)

    def render(self, images: Tensor, parameters: Tensor) -> Tensor:
        # The rounding of torch.pow depends on a value's place in the batch.
        logarithms = images.clamp(min=1e-26).log_().mul_(per_image(parameters[:, 0]))
        return logarithms.clamp_(min=_LEAST_LOGARITHM).exp_().mul_(images.sign())

    def critical(self, image: Tensor) -> Tensor:
        return self.every_amount()


class ColourChange(Corruption):
    """A corruption that needs red, green and blue, and makes no random choice."""

    def __init__(self, setup: fuzzcore.Setup, low: float, high: float) -> None:
        super().__init__(setup, low, high)
        if (channels := setup.shape[0]) != 3:
            seeds = "are grey" if channels == 1 else f"have {channels} channels"
            raise fuzzcore.NotApplicable(
                f"it is for colour images with red, green and blue, and the seeds {seeds}."
            )

    @property
    def is_worthwhile(self) -> bool:  # type: ignore[override]
        """Whether any seed has a colour. Grey images are often stored with three channels."""
        seeds = self.setup.seeds
        images = (seeds.inputs(slice(row, row + 1))[0] for row in range(len(seeds)))
        return any(bool((image != image[0]).any()) for image in images)

    def critical(self, image: Tensor) -> Tensor:
        return self.every_amount()


class Saturation(ColourChange):
    """Make the colours paler or stronger.

    low, high: the factor on each pixel's difference from its grey. 0 gives a grey image.
    """

    possible = (0, 20)
    neutral = 1

    def __init__(self, setup: fuzzcore.Setup, *, low: Amount = 0.2, high: Amount = 2.5) -> None:
        super().__init__(setup, low, high)

    def render(self, images: Tensor, parameters: Tensor) -> Tensor:
        red, green, blue = images.split(1, 1)
        grey: Tensor = (red * _LUMA[0]).add_(green * _LUMA[1]).add_(blue * _LUMA[2])
        return (images - grey).mul_(per_image(parameters[:, 0])).add_(grey)


class Hue(ColourChange):
    """Turn every colour around the colour wheel of HSV.

    low, high: the angle, in degrees. A positive angle turns red towards yellow.
    """

    unit = "°"
    possible = (-180, 180)

    def __init__(self, setup: fuzzcore.Setup, *, low: float = -30, high: float = 30) -> None:
        super().__init__(setup, low, high)

    def render(self, images: Tensor, parameters: Tensor) -> Tensor:
        cv2, (rows, _, height, width) = opencv(), images.shape
        # Each image is one line of pixels for OpenCV, which treats every line alike.
        lines = torch.stack(images.float().cpu().flatten(2).unbind(1), 2).numpy()
        hsv = cv2.cvtColor(lines, cv2.COLOR_RGB2HSV)
        # OpenCV takes angles above 360°, but no negative ones.
        hsv[:, :, 0] += (parameters[:, :1] % 360).cpu().numpy()
        turned = torch.from_numpy(cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB, lines))
        return torch.stack(turned.unbind(2), 1).view(rows, 3, height, width).to(images)


class WhiteBalance(ColourChange):
    """Tint the image, as the light of a lamp or of a blue sky does.

    low, high: the share by which red rises and blue falls. A negative share gives a colder image.
    """

    verb = "white balance"
    possible = (-1, 1)

    def __init__(self, setup: fuzzcore.Setup, *, low: Amount = -0.35, high: Amount = 0.35) -> None:
        super().__init__(setup, low, high)

    def render(self, images: Tensor, parameters: Tensor) -> Tensor:
        gains = 1 + parameters[:, :1] * parameters.new_tensor([1, 0, -1])
        return images * gains[:, :, None, None]
