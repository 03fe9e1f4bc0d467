"""Decides whether a ReLU network can violate a property anywhere in a box of inputs.

Verification has four stages: model -> traced network -> bounds -> branching.
`fuzzcore.verification.network` traces the model, and defines the words *neuron*, *source* and
*box*. This package does the rest, by branch and bound.

A property describes a failure by linear constraints on the outputs. A *row* is one constraint: an
affine function of the outputs that must be at most 0. It is not an item of a batch. A *clause* is a
set of rows, and is one way to fail: the model fails at an input that meets all the rows of some
clause. So a clause is *ruled out* in a region once a lower bound on one of its rows, or on a
weighted mean of its rows, is above 0. Until then it is *open*. A region with an open clause is
split in two. The property is proved when no region is left.

Bounds are loose because of *unstable* ReLUs, whose pre-activation may have either sign in the
region. Such a ReLU is *relaxed*: it is replaced by a line below it and a line above it. Splitting
makes ReLUs stable. A *leaf* is a region that is not worth splitting any further.

Read the modules in this order:

- `problem` has the property, and the batches of boxes and bounds that the others exchange.
- `bounds` computes lower bounds over boxes, and `dual` tightens them.
- `branching` splits regions, either on an input or on a ReLU.
- `falsify` searches for a counterexample on the real model.
- `output_layers` allows for a final softmax, sigmoid or threshold.
- `solver` runs all of these, and checks the traced network against the real model.

Three rules keep a proof sound. Every bound allows for the model's rounding, by `Boxes.errors`.
Every bound is also widened by the *slack*, `Problem.slack`, which allows for the solver's own
rounding. And a clause is ruled out only by a strict comparison, such as `bound > 0`, which is false
for NaN. So `~(bound > 0)` must never be rewritten as `bound <= 0`.
"""
