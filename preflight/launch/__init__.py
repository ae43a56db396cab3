"""Reads a task's place in its job from the environment. One file per launcher; `detection.py` has their order."""

from preflight.launch.detection import detect

__all__ = ["detect"]
