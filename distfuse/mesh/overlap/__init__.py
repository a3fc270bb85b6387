"""Passes on the SPMD program that hide communication: chunking and bucketing."""
