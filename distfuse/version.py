"""The version of this package. Packaging and the caches read it here."""

VERSION = "0.2.0"
