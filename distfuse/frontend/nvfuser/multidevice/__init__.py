"""nvFuser's `multidevice_schedule` hook: its annotations become a definition with shardings.

`hooks.py` runs the hook. The new definition is then planned like any other sharded one.

- `annotator`: receives the hook's `fd.sched` calls.
- `annotated_tensor`: what those calls have said about one tensor.
- `shardings`: derives every tensor's sharding from the annotations, by nvFuser's rules.
- `translate`: rewrites the records with those shardings.
"""
