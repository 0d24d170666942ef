"""All code that reads a jaxpr, whose details differ between versions of JAX.

`questions.py` inspects a jaxpr, and `program.py` runs parts of one.
"""
