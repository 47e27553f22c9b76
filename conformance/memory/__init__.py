"""Holds the memory model against torch's own allocator, on the null driver: see docs/memory.md."""
