"""The self-check's work: each operation on random inputs, at shapes taken from a model's operands.

A function yields the outputs of the kernel that it is named for. Of its operand it reads no values.
"""
