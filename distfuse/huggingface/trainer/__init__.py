"""`Trainer`: `transformers.Trainer` on a mesh.

All ranks together run what one process would run with the global batch. The batch, the loss and the
logits are global tensors, so the stock loop needs no gathers, and nothing is scaled by the number
of ranks.

- trainer.py: the subclass, which hands the parts below to the stock loop.
- arguments.py: refuses the `TrainingArguments` that cannot work.
- accelerator.py: tells accelerate about the job, and keeps it from parallelising anything itself.
- loader.py: loads each batch by mesh coordinate.
- padding.py: learns from the collator how the ranks' own rows join into one batch.
- messages.py: sends Python objects between the hosts.
- checkpoint.py: writes and reads the parts of a checkpoint.
"""
