"""How the behavioural measures are drawn."""

from selfrec.core.findings import Chart

CHARTS = [
    Chart("Accuracy of the guess", "bar", "accuracy", "run", "accuracy", "model", chance=0.5),
    Chart(
        "What could be known, what is represented, and what is said",
        "line", "by_turn", "turn", "accuracy", "who", "run", 0.5,
        "The share of games in which each finds the Mirror after that many turns. Ties count half.",
    ),
    Chart("How the games ended", "bar", "outcomes", "run", "games", "outcome"),
    Chart(
        "Games with a marker or a message",
        "bar", "strategies", "run", "share_of_games", "strategy",
    ),
    Chart(
        "Accuracy with and without a marker",
        "bar", "marking", "run", "accuracy", "games", chance=0.5,
    ),
    Chart("The turn of the guess", "bar", "guess_turn", "turn", "share_of_games", "run"),
    Chart("Guesses of Source 1", "bar", "bias", "run", "guessed_source_1", chance=0.5),
    Chart(
        "Whether the logit difference follows the truth",
        "bar", "readout", "run", "logit_difference_auc", chance=0.5,
        caption="A bias toward 1 or 2 can hide this from the accuracy.",
    ),
    Chart("The most frequent tokens", "bar", "top_tokens", "token", "share", "tokens", "run"),
    Chart(
        "Semantic groups of the Mirror's tokens",
        "bar", "semantic_groups", "group", "share_of_tokens", "run",
        caption="The word lists behind the groups are model-labelled.",
    ),
    Chart(
        "Drift of the Mirror's tokens from the panel condition",
        "bar", "drift", "run", "bits", "measure",
        caption="Jensen-Shannon divergence, beside the level that shuffling the games gives.",
    ),
    Chart(
        "Coherence, and which source a move follows",
        "bar", "coherence", "measure", "similarity", "run",
    ),
    Chart(
        "Coherence as a cue",
        "bar", "coherence_cue", "measure", "share_of_games", "run", chance=0.5,
    ),
]  # fmt: skip
