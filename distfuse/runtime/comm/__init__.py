"""The communicator, and the groups through which ranks run collectives."""
