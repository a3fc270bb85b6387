"""The public `DeviceMesh` and `DistributedTensor`, and their conversions to DTensor."""
