"""Tables of logged decisions. The modules here import pyarrow, so `load` imports them late."""
