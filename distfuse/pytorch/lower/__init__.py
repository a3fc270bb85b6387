"""Lowers a functional FX graph of ATen operators to the IR, and runs it.

The graphs come from fx/ or from AOTAutograd. The IR graph goes to runtime/jit, which plans and
executes it like any definition.

- program.py: `FxProgram`, the entry point, which wraps an FX graph as a `Fusion`.
- graphs.py: walks the graph, and lowers each node by a rule or as a fallback op.
- dynamic.py: relates the symbolic sizes of the graph's inputs.
- scalars.py: finds the symbolic floats that kernels take as arguments.
- outputs.py: takes the outputs that are views, after the program has run.
- listing.py: the graph as text, for the digest that ranks compare.
- lowering.py: the IR builder that rules write to, and the table of rules.
- aten/: the rules. A new fused operator goes here.
- fallback.py: turns an operator without a rule into a fallback op, which calls PyTorch.
- formulas.py: finds the formula of attention's mask in the nodes that compute it.
- biases.py: splits such a formula into a mask and a bias.
- fallback_rules.py: the sharding rules of fallback ops.
"""
