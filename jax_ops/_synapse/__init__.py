"""Delays, plasticity, and weights that are not stored for each synapse."""
