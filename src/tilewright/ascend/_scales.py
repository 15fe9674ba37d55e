"""The hardware's scales, which are float32 numbers without their low 13 bits."""

# The bits that are kept, of the low 32.
SCALE_MASK = 0xFFFFFFFF >> 13 << 13
