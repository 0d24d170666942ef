"""One step of one array. Nothing here knows a tree of parameters.

`rules.py` has the papers' formulas. `kernel.py` runs one on moments that `formats.py`
stores, and `rounding.py` lands the update on a half-precision weight.
"""
