"""Refuses the `TrainingArguments` that cannot work on a mesh, and says what to do instead."""

from __future__ import annotations

from transformers import TrainingArguments

from distfuse.ir.errors import ArgumentError

_MESH = "The model's mesh and shardings decide how it is parallelised"
_REFUSED = {
    "deepspeed": _MESH,
    "fsdp": 'Give fully_shard="dp" to dh.from_pretrained or df.parallelize instead',
    "parallelism_config": _MESH,
    "torch_compile": "distfuse compiles the model already",
    "use_liger_kernel": "distfuse fuses the model's kernels itself",
    "auto_find_batch_size": "A rank that runs out of memory cannot start again without the others",
    "enable_jit_checkpoint": "A signal reaches the ranks at different steps. Use save_steps",
    "save_on_each_node": "Each rank writes a part of a checkpoint, so all must share output_dir",
}
# The others have kernels that take a parameter's address, or they step inside the backward pass.
_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused", "adafactor", "adagrad", "rmsprop", "sgd")


def check(args: TrainingArguments) -> None:
    for name, advice in _REFUSED.items():
        if getattr(args, name, None):
            raise ArgumentError(f"dh.Trainer cannot take TrainingArguments({name}=...). {advice}.")
    if args.train_sampling_strategy == "batch_rebalance":
        raise ArgumentError(
            'dh.Trainer cannot take train_sampling_strategy="batch_rebalance", since all ranks\' '
            'rows have one length. Use "group_by_length".'
        )
    if args.optim not in _OPTIMIZERS:
        name = getattr(args.optim, "value", args.optim)
        raise ArgumentError(
            f"dh.Trainer cannot take optim={name!r}. Use one of {', '.join(_OPTIMIZERS)}, or give "
            "an optimiser that takes DTensors as optimizer_cls_and_kwargs."
        )
