"""Prove from the source of the whole project that a fix changes nothing but the device.

A fix comes with a claim (`*_claims.py`), and is unsafe until that is proved. A proof follows each value
that the fix touches through the project, and accepts only the uses that it knows. Any other use ends the
proof, and becomes the reason that the finding gives.
"""
