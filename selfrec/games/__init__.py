"""The games. Each has settings, rules and measures, and touches no model, cache or run folder."""
