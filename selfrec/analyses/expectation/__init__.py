"""Does a model's stream at a token carry its own expectation of it, rather than any model's?"""
