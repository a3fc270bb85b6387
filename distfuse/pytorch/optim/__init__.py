"""The fused step of PyTorch's optimisers, under `torch.compile(..., backend="distfuse")`.

Dynamo would trace every parameter, at a fifth of a second each, and again for a new learning rate
or another set of gradients. So the optimiser's own Python runs on every step instead, while its
foreach calls are recorded rather than run. Their numbers become arguments of the kernels.

- step.py: takes the step from Dynamo, and makes the optimiser use its foreach form.
- representatives.py: spares the optimiser all parameters but one, where it treats them alike.
- recorder.py: records the calls as programs over lists.
- kernels.py: runs such a program, with one launch for many elements of the lists.
"""
