"""Every call that a definition can record, as a small function over the IR's primitives.

Each function takes the `Tracer` and its operands, checks them, and adds primitives to the graph.
Importing this package registers them all in `trace/registry.py`, from which `fd.ops` is made.

- `boundary`: inputs, constants, outputs, copies and shardings.
- `factories`, `random`: tensors that are made from scalars.
- `pointwise`, `shapes`, `indexing`: elementwise ops, views, gathers and scatters.
- `reductions`, `normalisation`, `ordering`: reductions, batch norm, argmax and sorts.
- `library`, `attention`: matmuls and attention.
"""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")  # This registers its ops.
