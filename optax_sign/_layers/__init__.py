"""The layer-wise step. It needs only `init` and `update` of a transformation.

`plan.py` cuts the loss into the stages of `stages.py`, and `passes.py` runs those both
ways. `sliced.py` steps each layer that the backward pass hands over.
"""
