"""`parallelize`: runs an unmodified module on a mesh."""
