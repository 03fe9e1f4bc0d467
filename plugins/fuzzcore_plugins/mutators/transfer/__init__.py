"""Transfer attacks: gradient steps on surrogate models, for a target that gives no gradients.

`mutator.py` has the loop, and names the published methods. Each step takes gradients
(`gradients.py`), combines them into a direction, and moves that way (`steps.py`).
"""
