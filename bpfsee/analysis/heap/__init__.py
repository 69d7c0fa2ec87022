"""The leak verdict: which unfreed blocks a process can still reach."""
