"""User schedules: from the calls of a `schedule` hook to stages for the one lowering."""
