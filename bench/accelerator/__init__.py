"""One short command that tries jaxrl on an accelerator."""
