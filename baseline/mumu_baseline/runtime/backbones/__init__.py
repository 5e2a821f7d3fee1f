"""Each family's forward pass and decoder step. The module NAME defines the family NAME's `BACKBONE`."""
