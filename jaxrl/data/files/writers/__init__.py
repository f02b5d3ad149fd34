"""Writing a Record in each format. The readers make Episodes, and so stand above these."""
