"""What maintainers run. docs/reference/contributing.md has the commands."""
