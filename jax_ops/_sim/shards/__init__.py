"""A network on several devices, each with a range of every population and the edges onto it."""
