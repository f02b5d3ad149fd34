"""What each contestant of a race runs."""
