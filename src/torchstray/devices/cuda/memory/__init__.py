"""The memory that a program would take on a real GPU. Nothing is tracked, or paid for, until somebody asks.

`allocator` is CUDA's caching allocator, and `tracker` ties its blocks to the program's tensors. `tracking`
switches on the hooks that feed the tracker. `workspaces`, `fused`, `attention` and `optimizers` say where
CUDA allocates otherwise than the CPU does.
"""
