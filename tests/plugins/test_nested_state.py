"""A component's state may nest tensors and arrays, and comes back as it was."""

import re

import numpy as np
import pytest
import torch

import fuzzcore
from fuzzcore import testing
from support import DENSE, SEEDS, offering, raw_records

QUICK = {"max_seeds": 10, "samples": 50, "rng": 1, "mutator": "mine", "radius": 3}


def rich_state():
    return {
        "plain": torch.arange(3),
        "half": torch.tensor([1.5, -3e38], dtype=torch.bfloat16),
        "list": [torch.tensor(2.5), (torch.ones(2, 3).T, None), [], ()],
        "by number": {0: torch.zeros(0, 2), "0": torch.ones(1).bool(), (1, "a"): float("inf")},
        "arrays": [np.arange(4, dtype=np.uint16), np.array(1.5), np.array([1 + 2j])],
        "complex": torch.tensor([1 + 2j]).conj(),
        "__metadata__": torch.ones(1),
        "like a marker": {"__fuzzcore__": "tuple", "items": [1]},
        7: torch.tensor(0.5, dtype=torch.bfloat16),
    }


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(ours, dict):
        assert ours.keys() == theirs.keys()
        for key in ours:
            assert_same(ours[key], theirs[key])
    elif isinstance(ours, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    elif isinstance(ours, torch.Tensor | np.ndarray):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert ours.tolist() == theirs.tolist()
    else:
        assert ours == theirs


def keeping(make_state, loaded):
    class Mine(fuzzcore.Mutator):
        def mutate(self, parents, step):
            return parents.inputs + 0.1 * torch.randn(parents.inputs.shape, generator=step.rng)

        def state_dict(self):
            return make_state()

        def load_state_dict(self, state):
            loaded.append(state)

    return offering(mutators={"mine": Mine})


def test_a_state_comes_back_as_it_was_after_a_merge_and_from_a_pack(cli):
    loaded = []
    plugin = keeping(rich_state, loaded)
    for rng, name in enumerate("ab"):
        fuzzcore.run(DENSE, SEEDS, corpus=name, plugin=plugin, **QUICK | {"rng": rng})
    assert cli("merge", "a", "b", "-o", "c").code == cli("pack", "c", "-o", "c.pack").code == 0
    fuzzcore.resume("c.pack", corpus="d", plugin=plugin, samples=10)
    (state,) = loaded
    assert_same(state, rich_state())


class Learner(fuzzcore.Mutator):
    """Add noise whose size an optimiser moves."""

    def __init__(self, setup):
        self.size = torch.full((1,), 0.1, requires_grad=True)
        self.optimiser = torch.optim.Adam([self.size], lr=0.01)

    def mutate(self, parents, step):
        self.size.grad = torch.randn(1, generator=step.rng)
        self.optimiser.step()
        noise = torch.randn(parents.inputs.shape, generator=step.rng)
        return parents.inputs + self.size.detach() * noise

    def state_dict(self):
        return {"size": self.size, "optimiser": self.optimiser.state_dict()}

    def load_state_dict(self, state):
        self.size.data = state["size"]
        self.optimiser.load_state_dict(state["optimiser"])


def test_a_mutator_with_an_optimiser_resumes_exactly():
    testing.check_mutator("learner", plugin=offering(mutators={"learner": Learner}))


def test_a_path_that_is_the_key_of_a_tensor_is_not_stored(tmp_path):
    loaded, state = [], {"files": {str(tmp_path / "a.png"): torch.ones(2)}}
    plugin = keeping(lambda: state, loaded)
    fuzzcore.run(DENSE, SEEDS, corpus="c", plugin=plugin, **QUICK)
    assert not any(bytes(tmp_path) in record for record in raw_records("c").values())
    fuzzcore.resume("c", plugin=plugin, samples=10)
    assert_same(loaded, [state])


def endless():
    items = []
    items.append(items)
    return {"loop": items}


@pytest.mark.parametrize(
    ("state", "phrase"),
    [
        ({"a": [1, {2: {3}}]}, "a set at state['a'][1][2]"),
        ({"a": np.array([None])}, "a NumPy array of object at state['a']"),
        ({"a": torch.eye(2).to_sparse()}, "not dense at state['a']"),
        ({"a": {torch.ones(1): 1}}, "a Tensor as a key at state['a']"),
        (endless(), "holds itself at state['loop']"),
        (None, "a NoneType"),
    ],
)
def test_what_cannot_be_stored_is_named_with_its_place(state, phrase):
    with pytest.raises(fuzzcore.RunError, match=re.escape(phrase)) as caught:
        fuzzcore.run(DENSE, SEEDS, corpus="c", plugin=keeping(lambda: state, []), **QUICK)
    assert re.search(r"the mutator 'mine' .* returned .*`state_dict`", str(caught.value))
