"""Spiking layers, apart from the framework that holds their parameters."""
