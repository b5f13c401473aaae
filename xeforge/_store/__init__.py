"""What is kept between runs: the corpus of attempts, and the replies of models."""
