"""Hugging Face's models, checkpoints and `Trainer` on a mesh. It needs `distfuse[huggingface]`.

- layout/: `shardings`, which gives `parallelize` its arguments for any `transformers` model.
"""

from distfuse.huggingface.layout import shardings

__all__ = ["shardings"]
