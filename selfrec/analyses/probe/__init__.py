"""Linear probes, always beside the baselines that say what their score means."""
