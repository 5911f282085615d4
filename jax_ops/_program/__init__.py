"""Compiles a JAX function of scalars to the IR of `src/program`. It knows nothing of neurons."""
