"""Arms, plans and the order of a study's stages."""
