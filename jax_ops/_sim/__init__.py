"""The simulation engine. `jax_ops.sim` lists what is public."""
