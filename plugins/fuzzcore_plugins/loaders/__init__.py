"""The built-in loaders, one for each form of the MODEL argument.

Do not rename a torch module class of this package, or edit its `repr` or its `forward`, not even a
comment there. They are hashed into the digest by which a stored corpus recognises its model, and
the corpus drops its proofs when that digest changes. The rest of such a class is free to change.
"""
