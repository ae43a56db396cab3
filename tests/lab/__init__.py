"""Real hosts, launchers and faults on one machine."""
