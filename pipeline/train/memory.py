"""An estimate of one rank's peak memory."""

BUCKET_ELEMENTS = 2**25
