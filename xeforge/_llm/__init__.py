"""The LLM as a proposer: the prompt, the client, and turning a reply into a checked edit."""
