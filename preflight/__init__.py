"""Checks a distributed GPU job inside its own allocation, and names what would break it."""

__version__ = "0.1.0"
