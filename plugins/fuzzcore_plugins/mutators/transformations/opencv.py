"""OpenCV, imported on first use: that is slow, and most campaigns do without it."""

from functools import cache
from typing import Any

import torch


@cache
def opencv() -> Any:
    import cv2

    cv2.setNumThreads(min(cv2.getNumThreads(), torch.get_num_threads()))
    return cv2
