"""One network over several devices."""
