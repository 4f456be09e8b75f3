"""The memory plan, the arena that holds it, and the seal: the only code that allocates on a device."""
