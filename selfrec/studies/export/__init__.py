"""What a study writes for its paper: tables, figures, the methods paragraph and the bundle."""
