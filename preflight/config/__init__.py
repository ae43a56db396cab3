"""Flags, environment and TOML become one validated `Config`."""

from preflight.config.options import Config
from preflight.config.sources import load_config

__all__ = ["Config", "load_config"]
