"""`choose_shardings`: finds the fastest layout of a model that fits the GPUs' memory.

An integer program proposes layouts, and planning/ judges them, since only it knows what the
partitioner really makes of a layout. Both see a few of the model's equal layers, not all.

- search.py: has the best proposals judged, and says what would fit if none does.
- proposals.py: lists the uses of the mesh axes, and solves for each.
- batch.py: finds the batch in the example, and makes smaller ones.
- blocks.py: finds the equal layers, and shortens the model.
- joint.py: traces both passes to one graph, in which the nodes of equal layers are tied.
- options.py: lists a node's strategies along one mesh axis, and prices its work.
- solver.py: the integer program over those strategies.
- highs.py: hands it to HiGHS.
- judge.py: plans the shortened model, extrapolates to the whole, and decides what is recomputed.
- keywords.py: spells a layout as `parallelize`'s keyword arguments.
"""
