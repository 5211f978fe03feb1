"""The Injection game: a vector is added to the model's state, and the model is asked about it.

- In the table `controls`, `follows` is the share of games that follow, and `logits` how far the
  log-odds move. `accuracy` is how often the likeliest option is right, and `mass` the options'
  total probability. `text_damage` is the KL divergence of the next token, as a mean over the tokens
  that get the vector. `damage` is the same at the answer, with the options as one outcome, so it is
  near 0 as long as the model still answers with one of them.
- Vectors are measured once, with any adapter off, and kept in the run. So a model gets the same
  ones before and after teaching, and so does another reader. There can be up to 2,000 concepts.
- Teaching leaves out the unrelated question. A model that is taught `identify` may name the concept
  there too, and then gets no `yes`.
- `probe` has the targets `answer`, and `injected`, which is no surprise from `layer` on.
"""

from selfrec.games.injection.game import Injection as Injection
