"""Proofs: sweeps of a transformation, and verification of a ball or of a property file.

A *claim* is a sentence about each seed, such as "Every result of rotate -5° to 5° keeps the seed's
class". A *proof* is what a corpus stores for a claim: the sentence, digests of the model, and a
status for each seed. A *prover* decides the seeds that are still open.

Read the modules in this order:

- `run` has the commands. It opens a session, and checks that its stored proofs still hold.
- `context` connects a prover to that session, and has the commands' results.
- `sweep` is the prover that runs every distinct result of a transformation.
- `robustness` is the prover that gives each seed's ball to the solver.
- `vnnlib` gives a property file to the solver. It needs no seeds, and stores nothing.
- `neuron_bounds` bounds the layers that count for coverage, over the balls of a test set.
- `network` traces a model, and `solver` decides properties of the traced network.
"""
