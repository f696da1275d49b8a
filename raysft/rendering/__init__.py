"""The renderers, which turn a branch of a chat into text with targets."""
