"""The games. Each is rules and measures only, and touches no model, cache or run folder."""
