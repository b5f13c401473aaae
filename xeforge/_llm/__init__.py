"""The language model as a proposer: what it is asked, and what is made of its reply."""
