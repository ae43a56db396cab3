"""Runs the user's own dataloader, under a guard that keeps it from hanging or from filling the machine."""
