"""Wrappers that give a model of the transformers library the inputs and outputs of its task."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

#: The level of the grey with which fuzzcore pads an image, on 0..1.
_PADDING = 114 / 255
#: Backbones take no less than this height and width.
_LEAST_SIDE = 32


class Pooled(nn.Module):
    """Returns the vector that a vision model gives for each image."""

    def __init__(self, model: Any, takes_class_token: bool) -> None:
        super().__init__()
        self.model, self._takes_class_token = model, takes_class_token

    def forward(self, inputs: Tensor) -> Tensor:
        output = getattr(self.model, "get_image_features", self.model)(pixel_values=inputs)
        return self._vectors(output).flatten(1)

    def _vectors(self, output: Any) -> Tensor:
        if isinstance(output, Tensor):
            return output
        vectors: Tensor | None = output.get("image_embeds", output.get("pooler_output"))
        if self._takes_class_token:
            vectors = output.last_hidden_state[:, 0]
        if vectors is None:
            raise TypeError(
                f"a {type(self.model).__name__} gives no pooled vector. "
                "Wrap it in a module that returns one, and pass FILE.py:NAME."
            )
        return vectors


class Boxes(nn.Module):
    """Returns a detector's boxes as corners in pixels, with a probability for each class."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor) -> dict[str, Tensor]:
        return self._decoded(self.model(pixel_values=inputs), *inputs.shape[2:])

    def _decoded(self, output: Any, height: int, width: int) -> dict[str, Tensor]:
        logits, (centres, sizes) = output.logits.float(), output.pred_boxes.float().split(2, 2)
        # The families with a softmax have a last column for "no object".
        has_softmax = logits.shape[2] > self.model.config.num_labels
        scores = logits.softmax(2)[..., :-1] if has_softmax else logits.sigmoid()
        corners = torch.cat([centres - sizes / 2, centres + sizes / 2], 2)
        return {"boxes": corners * corners.new_tensor([width, height] * 2), "scores": scores}


class WithoutPadding(nn.Module):
    """Runs a detector on each image alone, without the grey at its bottom and its right.

    The detector then gets what transformers' own pipeline gives it.
    """

    def __init__(self, model: nn.Module, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.model, self._mean, self._std = model, list(mean), list(std)

    def forward(self, inputs: Tensor) -> dict[str, Tensor]:
        outputs = [self.model(self._cropped(image)) for image in inputs.split(1)]
        return {key: torch.cat([output[key] for output in outputs]) for key in outputs[0]}

    def _cropped(self, image: Tensor) -> Tensor:
        values = image[0].detach().float()
        mean, std = (values.new_tensor(each).view(-1, 1, 1) for each in (self._mean, self._std))
        is_content = ((values * std + mean - _PADDING).abs() > 0.5 / 255).any(0)
        height, width = (
            max(_LEAST_SIDE, len(line) - int(line.flip(0).byte().argmax()))
            for line in (is_content.any(1), is_content.any(0))
        )
        return image[:, :, :height, :width]
