"""Converting models to and from transformers."""
