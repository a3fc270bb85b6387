"""Reports on a definition and its plans: text, profiles, checks and repro scripts.

A `FusionEntry` goes in, mostly with a call's arguments. Nothing here changes what a call computes.
The text of `explain` itself comes from `planner/inspect/`.

- `inspection`: the base class that gives `FusionDefinition` its reporting methods.
- `listing`: a plan's CUDA source and schedules.
- `profile`, `timeline`: `execute(profile=True)`, and reading torch.profiler's trace for it.
- `ranges`: a call's name on the timelines of other profilers.
- `validation`: the tolerances of `fd.validate`.
- `checking`: `fd.check`, which compares a sharded run with an unsharded one.
- `repro`: standalone scripts that reproduce a call.
"""
