"""Fits other libraries to a parallelised model. None is imported unless the script has done so.

- saving.py: takes over Hugging Face's `save_pretrained`, so that one rank writes whole tensors.
- output_hooks.py: installs transformers' hooks for hidden states without a graph break.
- decoding_masks.py: with CUDA graphs, lets the model make the masks that `generate` would.
- peft_support.py: corrects what PEFT assumes about DTensors.
- other_trainers.py: refuses the model to DDP, accelerate and the stock Trainer.
"""
