"""The back ends: two implementations of one `forward` call."""
