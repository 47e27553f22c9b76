"""Probes that run both on a real accelerator and on the simulated one, so that the two can be compared."""
