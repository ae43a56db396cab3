"""From a failed job's logs to its cause: bytes -> lines -> events -> a diagnosis."""
