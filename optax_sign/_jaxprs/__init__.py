"""All code that reads a jaxpr, whose details differ between versions of JAX."""
