"""The layer-wise step. It needs only `init` and `update` of a transformation.

Read `step.py` first. `plan.py` cuts the loss into the `stages.py`, `passes.py` runs
them both ways, and `sliced.py` steps each layer that the backward pass hands over.
"""
