"""From the ops that some fetches need to recorded programs on a backend."""
