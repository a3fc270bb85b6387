"""Everything that touches a device, another rank, or state that outlives a call."""
