"""Random and regular connectivity."""
