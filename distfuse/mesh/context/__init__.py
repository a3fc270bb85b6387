"""Context parallelism: attention whose sequence is sharded.

A factor rule lets each rank compute on its own shards. That cannot describe queries that need the
keys of other ranks, so attention has strategies in which the ranks communicate as they compute.

- `rule` adds those strategies to the ones that propagation compares, and prices them.
- `schemes` has the two ways to bring queries and keys together: stripes and halos.
- `lowering` builds a rank's part: an attention call for each part of the keys, and the combination
  of their partial results.
"""
