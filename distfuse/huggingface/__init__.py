"""Hugging Face's models, checkpoints and `Trainer` on a mesh. It needs the `huggingface` extra.

- layout/: `shardings`, which gives `parallelize` its arguments for any `transformers` model.
- loading/: `from_pretrained`, which reads a checkpoint straight into shards.
- command.py: `python -m distfuse plan`.
- trainer/: `Trainer`, which is imported on first use because it takes seconds.
"""

from typing import TYPE_CHECKING, Any

from distfuse.huggingface.layout import shardings
from distfuse.huggingface.loading import from_pretrained

if TYPE_CHECKING:
    from distfuse.huggingface.trainer.trainer import Trainer

__all__ = ["Trainer", "from_pretrained", "shardings"]


def __getattr__(name: str) -> Any:
    if name != "Trainer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        from distfuse.huggingface.trainer.trainer import Trainer
    except ModuleNotFoundError as error:
        raise ImportError(
            f"dh.Trainer needs {error.name}: install distfuse's `huggingface` extra."
        ) from error
    return Trainer
