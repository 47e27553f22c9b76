"""Short loops: a few first iterations, then only those at which something new happens, and the last.

`source_pass.py` rewrites the user's loops and counter tests to call `runtime.py`. There a `ShortLoop` follows
each execution of a loop. `patience.py` says when to cut it, and `stops.py` which iterations still run.
Ranges, lists and DataLoaders really skip (`sources.py`, `loaders.py`). A counter that the program keeps
itself cannot, so its tests are answered for the value that it would have had
(`counters.py`, `comparisons.py`).
"""
