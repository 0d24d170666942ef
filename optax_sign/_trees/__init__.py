"""One step of a tree of parameters.

`lift.py` turns a rule into an optax transformation, whose `update` hands each leaf to a
kernel through `step.py`. `states.py` has what is stored. `guard.py` clips and skips.
"""
