"""The caches on disk: the file format, and the cache directory.

The format of a saved fusion cache (a `.dfus` file) is defined in three places:

- `schema.fbs` is its FlatBuffers schema. `make schema` generates `schema_generated` from it.
- `file_format` packs and unpacks a whole file: identifier, `FORMAT_VERSION`, definitions, cubins.
- `distfuse/frontend/record/serialization.py` encodes the records of each definition, which are
  opaque bytes at this level.

Every file ever written must stay readable; docs/caching.md says how to change the format. The other
modules store bytes safely:

    directory    where the cache directory is; storing, fetching and evicting its entries
    permissions  whether another user could change an entry
    atomic_file  appends the checksum, and replaces a file in one step

The fusion cache (`frontend/record/`) calls this package for saved files, and `runtime/backends/`
calls it for cubins and the emulator's libraries.
"""
