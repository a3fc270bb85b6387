"""Loads a `transformers` checkpoint straight into each rank's shards.

`transformers` does all but the reading: it finds the files, builds the model, and renames, converts
and ties the weights. It works on tensors that only know where their values are stored, and
`parallelize` then asks each of those for this rank's part.

- pretrained.py: `from_pretrained`, which chooses the class and runs the steps.
- checkpoint.py: runs `transformers`' loading on lazy tensors, and checks that the files fit.
- files.py: opens a file of weights as lazy tensors.
- lazy.py: a tensor that defers operators, and reads any part of the result.
"""

from distfuse.huggingface.loading.pretrained import from_pretrained

__all__ = ["from_pretrained"]
