"""Bits in 32-bit words, and their products."""
