"""`treadle verify`: the promises, tried on the user's own experiment."""
