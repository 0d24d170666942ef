"""The functions that `optax_sign` exports, with their documentation.

Start at `optimizers.py`. Each of the other files has a wrapper or a few helpers.
"""
