"""The one lowering: a segment and any `Schedule` go in, and kernel IR comes out.

`generate.py` calls `kernel.lower`, and prints the result. The lowering derives indices, predicates,
buffer sizes and barriers, and raises a `ScheduleError` for a schedule that cannot run.

For example, take `sqrt(sum(x, 1))` with `x: f32[1000, 64]`, and a schedule of two stages that gives
each row a warp. A loop prints as `name:binding(extent)`.

    registers f32[1000] at depth 1: row:bx(1000) colo:serial(2) coli:tx(32)
    global f32[1000] at depth 0: row:bx(1000)

Loops bound to the grid or the block become `bx` and `tx`, and only the serial loop remains a loop:

    f32 total0[1];                                     // stage 1: its buffer, in registers
    total0[0] = 0.0f;
    for (index_t k0 = 0; k0 < 2; ++k0) {               // colo
      const f32 t0 = load(in0, bx * 64 + k0 * 32 + tx);
      total0[0] = total0[0] + t0;
    }
    for (index_t k2 = 0; k2 < 5; ++k2)                 // coli is reduced across threads
      total0[0] = total0[0] + shuffle_xor(total0[0], 1 << i32(k2));
    const f32 t1 = sqrt(total0[0]);                    // stage 2: the sqrt is inlined
    if (tx == 0) store(out0, bx, t1);                  // it has no tx loop, so one thread stores

A buffer has an entry for each iteration of the loops that are private to its stage and are not
reduced, which makes one here. The split of `col` is exact, so no bounds predicate is needed.

The modules, from the driver down:

- `kernel`: the launch dimensions, the loops that stages share, and the hardware's limits.
- `stages`: one stage, by its kind, into a `lowered.LoweredStage`. The special kinds are in
  `reductions` (with `block_reduction`), `tma`, `scan_sort`, `pull`, `matmul/` and `attention/`.
  The last two share `pipeline_barriers` and `tile_scheduler`.
- `values`: the expressions that compute a stage's elements.
- `body` and `vectorise`: where statements go in the stage's loops, and which accesses are vectors.
- `buffers` and `loops`: on-chip buffers, and the index maps between loops and root axes.
- `barriers`, `warp_specialisation` and `peer` (memory): passes over the finished body.
- `context` and `resources`: the state that all stages of a kernel share.
"""
