"""All that is kept between runs, and its formats: results, saved calls, the corpus, replies."""
