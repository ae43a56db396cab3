"""Does the master resolve and answer? Did everyone arrive, once, with the same software and settings?"""
