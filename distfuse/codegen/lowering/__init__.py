"""The one lowering, from any schedule to kernel IR. `kernel.lower` is the way in."""
