"""Turns a torch model into the affine maps and ReLUs that the solver reasons about.

Verification has four stages: model -> traced network -> bounds -> branching. This package does the
first step, and `fuzzcore.verification.solver` does the others. Read the modules in this order:

- `affine` has sparse affine maps, and builds a network from them.
- `layers` has the finished `Network`, which computes in float64.
- `rounding` bounds how far the model's own floating-point arithmetic may stray from that network.
- `operations` translates each supported torch function into affine maps and ReLUs.
- `tracing` runs the model once, passes each call to `operations`, and refuses all other calls.

The same words are used in both packages:

- A *neuron* is one ReLU. Its *pre-activation* is the value that enters it. Neurons are numbered
  through all layers, and a layer's *span* is the slice of those numbers that the layer holds.
- A *source* is a vector that a layer may read. Source 0 is the input, and source n + 1 is the
  output of the ReLUs after layer n. A layer may read any earlier source, as in a residual network.
- A *box* is a set of inputs, given by a lower and an upper bound on each input value.
"""
