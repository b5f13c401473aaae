"""The flows behind the commands: sessions, proposers, and the evaluator that judges them."""
