"""The head that knows the detectors and segmenters of torchvision by their classes."""

from dataclasses import replace

import fuzzcore

#: Each task, by the Python modules that define a `forward` which returns its output.
_TASKS = {
    f"torchvision.models.{task}.{name}": task
    for task, names in {
        "detection": ("generalized_rcnn", "retinanet", "ssd", "fcos"),
        "segmentation": ("_utils", "lraspp"),
    }.items()
    for name in names
}


class Torchvision(fuzzcore.Head):
    """The detectors and segmenters of torchvision. They are recognised without --head."""

    def recognises(self, model: fuzzcore.Model) -> bool:
        return _task_of(model) is not None

    def describe(self, model: fuzzcore.Model) -> fuzzcore.Model:
        task = _task_of(model)
        if task is None:
            raise fuzzcore.InputError(
                "the model is no detector or segmenter of torchvision.",
                "Leave --head out, and pass --task.",
            )
        # A detector enlarges its input, and the rows of its later layers are boxes, not images.
        return replace(model, task=task, batch_size=1 if task == "detection" else None)


def _task_of(model: fuzzcore.Model) -> str | None:
    return _TASKS.get(getattr(model.module.forward, "__module__", ""))
