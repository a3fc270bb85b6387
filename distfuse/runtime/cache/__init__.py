"""The file format of the caches, which schema.fbs describes."""
