"""Tells about a definition and its plans: text, profiles, checks and repro scripts."""
