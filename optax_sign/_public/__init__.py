"""The functions that `optax_sign` exports, with their documentation."""
