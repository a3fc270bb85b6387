"""Hugging Face's models, checkpoints and `Trainer` on a mesh. It needs `distfuse[huggingface]`.

- layout/: `shardings`, which gives `parallelize` its arguments for any `transformers` model.
- loading/: `from_pretrained`, which reads a checkpoint straight into shards.
"""

from distfuse.huggingface.layout import shardings
from distfuse.huggingface.loading import from_pretrained

__all__ = ["from_pretrained", "shardings"]
