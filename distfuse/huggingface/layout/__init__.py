"""Chooses `parallelize`'s arguments for a `transformers` model, from the names of the mesh axes.

The choice decides only what is sent, never the numbers. It aims at Megatron's: attention and MLPs
start with column-parallel layers and end with a row-parallel one, the embedding and the logits are
sharded by vocabulary, and what lies between blocks by sequence.

- arguments.py: `shardings`, which puts the following together.
- layers.py: finds the linear layers and embeddings, also inside PEFT's wrappers.
- tp_plan.py: reads the model's own plan.
- structure.py: finds the blocks, and pairs the linear layers that the plan leaves out.
- experts.py: finds the parameters that stack experts.
- stages.py: divides the blocks among a pipeline's stages.
"""

from distfuse.huggingface.layout.arguments import shardings

__all__ = ["shardings"]
