"""The processes of one task, and how tasks agree with each other."""
