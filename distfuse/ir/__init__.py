"""The graph and everything that it is made of."""
