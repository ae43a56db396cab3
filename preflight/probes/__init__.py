"""Everything that touches the machine, torch or NVML. Probes return facts and judge nothing.

torch and pynvml are imported inside the functions that use them: the supervisor loads these modules too.
"""
