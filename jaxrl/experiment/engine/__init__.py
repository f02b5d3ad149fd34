"""What `train` does. All the state that changes during a run is here."""
