"""Generation, and the ways to and from transformers."""
