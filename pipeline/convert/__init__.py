"""The ways to and from transformers."""
