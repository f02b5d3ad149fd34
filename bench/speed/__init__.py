"""Races against other libraries, and the cost of loading and scaling."""
