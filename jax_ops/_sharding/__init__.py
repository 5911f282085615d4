"""Runs an op on each device's share of a batch, where XLA would gather its operands."""
