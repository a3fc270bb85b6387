"""Passes on the SPMD program that hide the cost of communication. `mesh/partition.py` runs them.

- `chunking` encloses steps in loops over chunks, whose extent `regions` finds.
- `bucketing` then launches small collectives together.
- `captures` helps the partitioner to build a loop's body.
"""
