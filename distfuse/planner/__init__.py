"""From a graph to the host program of one rank. `planner.plan` is the way in."""
