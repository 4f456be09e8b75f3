"""Recurrent layers: a convolution, then a recurrence by token for short chunks and by tile for long ones."""
