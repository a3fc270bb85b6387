"""nvFuser's `multidevice_schedule`: its annotations become a definition with shardings."""
