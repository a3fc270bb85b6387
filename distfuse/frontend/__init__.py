"""nvFuser's way of speaking: `FusionDefinition`, its handles and `fd.ops`."""
