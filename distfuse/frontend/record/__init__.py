"""Records a definition's calls, so that equal definitions share one fusion.

A user's calls go in. A `FusionEntry` comes out, which holds the records and the runtime's `Fusion`.

- `operators`: `fd.ops`, whose methods forward to the recorder.
- `recorder`: turns a call into a record, and its results into handles.
- `trie_cursor`, `trie`: look each call up in a trie, so that only new calls are traced.
- `replay`: traces records through the functions in `ops/`.
- `fusion_table`: the LRU table of finished definitions.
- `cache`: the public `FusionCache`, which also saves and loads that table.
- `portable`, `serialization`: records in a form that later versions can read, and as bytes.
- `script`: prints records as Python.
- `rewriting`: derives one definition's records from another's.
"""
