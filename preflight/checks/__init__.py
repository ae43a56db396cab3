"""Pure functions from facts to findings. A check never prints, exits or touches the machine."""
