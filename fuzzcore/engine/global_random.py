"""Noticing that some code has drawn from a global random generator."""

import pickle
import random

import numpy as np
import torch


def global_states() -> dict[str, object]:
    """Return the state of each library's global generator, by the library's name."""
    return {
        "torch": torch.get_rng_state().numpy().tobytes(),
        "NumPy": pickle.dumps(np.random.get_state()),
        "Python": random.getstate(),
    }


def drawn_since(before: dict[str, object]) -> str | None:
    """Return a library whose generator has changed since `global_states` was called, or None."""
    return next((name for name, state in global_states().items() if state != before[name]), None)
