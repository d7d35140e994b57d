"""What a run changes in the objects that it was given: found, saved and put back."""
