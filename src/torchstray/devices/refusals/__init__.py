"""What a device refuses although all operands are on it, and what it runs although the CPU cannot."""
