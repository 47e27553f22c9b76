"""What CUDA refuses on one device, and what it alone runs: recorded, and held against the simulator."""
