"""Takes a call's arguments, checks its guards, and finds or compiles the executable for it."""
