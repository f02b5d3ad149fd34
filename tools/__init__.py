"""What maintainers run. docs/contributing.md has the commands."""
